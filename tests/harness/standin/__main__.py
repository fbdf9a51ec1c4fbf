"""A stand-in for vLLM, SGLang, ATOM and `transformers serve`. Standard library only.

    python3 tests/harness/standin --dialect vllm --port P [--served-model-name NAME] [ENGINE FLAGS]

Or by an engine's own command, with bin/ on PATH and modules/ on PYTHONPATH. Then the weights and
the draft must exist on disk:

    vllm serve | sglang serve | python3 -m sglang.launch_server | transformers serve
    python -m atom.entrypoints.openai_server | lmcache server | atomesh launch

It listens on --host, or else on loopback. With an engine's own flags it is a prefill or a decode worker, for
sglang-router, vllm-router (NixlConnector only) or atomesh (mooncake only): see transfer.py.

It answers recorded questions, sums and differences (`What is 17 + 25?`), and a closing question about
the door code with the last `door code is DIGITS` of the prompt. Given tools, it calls one for each
city that is named. Anything else gets filler, which depends on the prompt alone unless a temperature
above 0 is sent. Under a forced acceptance length, all but the first token is filler.
Each setting is a variable, STANDIN_<NAME>:

    TTFT_MS, ITL_MS  time to the first token (1) and between tokens (0.2)
    CROWD_MS         added to the time to the first token for each other request that runs (0)
    START_S          time to load (0); meanwhile only SGLang's port is open
    ANSWERS          a jsonl file of `question` and `solution` (or `answer`) to replay;
                     only a max_tokens under 256 cuts them
    WRONG            share of recorded questions and sums answered wrong
    TRUNCATE         share of questions on which it rambles up to max_tokens
    EMPTY            share of questions answered with nothing
    SEED             picks which questions those are; 17 + 25 is one only at a share of 1
    SLIP             share of door codes missed and of tool calls declined, drawn for each request
    LOGPROB_NOISE    standard deviation of a change to each logprob, drawn for each request
    LOGPROB_SHIFT    the same of a change that is alike on every request and start: other weights
    REASONING        1 or 0: a reasoning field in chat (default: with a parser; on ATOM, for Kimi)
    ACCEPT           acceptance length, under a speculative flag (1 + 0.7 x the draft length)
    BLOCK_SIZE       the effective block size, whatever the flags ask for
    CONTEXT          the context length where no flag sets it (262144)
    POOL             tokens of KV on the GPU (262144)
    HOST_POOL        tokens that the host tier holds; it drops the oldest (2**30)
    TIER             off: the host tier never hits; corrupt: a hit changes the answer
    KV               on a decode worker. recompute: it prefills the prompt itself, and only its counters
                     tell; follow: if prefill fails in a transfer, it logs a traceback and exits 1
    METRICS          1 or 0: /metrics is there (default: vLLM, and SGLang with --enable-metrics);
                     1 also makes ATOM a newer one, with more flags: see atom.py
    API_KEY          the bearer token that /v1 routes ask for
    RECORD           a file that gets each generation request's body, one JSON a line
    STARTS           a file that gets a JSON line at each start and stop:
                     event, time, pid, host, port, model, gpus, role (null without one, as for kv_both)
    CLOCK            a file that gets the time of each event: ready, request, reply, stop
    PARENT           a pid; it exits once that is no longer its parent
    FAULT            one of the faults below
    FAULT_AFTER      generation requests served well before it strikes (0); probes count
    FAULT_LINE       printed when it strikes
    FAULT_ONCE       a marker file; only the start that creates it has the fault
    FLOOD_MB         size of the flood (8)

Faults:

    exit_start       exits 1 after START_S
    never_ready      loads for ever
    wrong_model      serves under another name
    ignore_sigterm   only SIGKILL ends it
    crash            exits 1 in the middle of a reply; a prefill worker, in the middle of the transfer
    freeze           every reply stops for good; /health stays 200, except SGLang's
    oom              allocates until it is killed; exits 1 at 2 GB
    flood            logs invalid UTF-8 and control characters, then exits 1
    error_event      streams end with HTTP 200, an error event and [DONE]; others get 500
    http_500         every generation gets 500
    short_output     replies are half as long as ignore_eos asks for
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from standin.life import main

    main(sys.argv[1:])
