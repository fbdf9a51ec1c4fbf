from servegate.diagnosis import log


def test_the_tail_of_a_hung_engine_is_not_our_own_polling(tmp_path):
    polls = 'INFO:     127.0.0.1:57538 - "GET /metrics HTTP/1.1" 200 OK\n' * 1500
    (file := tmp_path / "server.log").write_text(f"loading\nstep 41\n{polls}")
    assert log.tail(file) == ["loading", "step 41"]
