"""A KV offload tier really works. Runs once for each named cell that has one."""


def test_offload(offload_proof):
    """Prompts that were pushed out of the GPU come back from host memory, with the same answers."""
    assert offload_proof.verdict == "passed", offload_proof.cause
