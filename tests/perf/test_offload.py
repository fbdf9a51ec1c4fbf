"""A KV offload tier really works. Runs once for each named cell that has one.

Each line decides. Copy this test, and drop or add lines, to gate on something else.
"""


def test_offload(offload_proof):
    # Prompts that were pushed out of the GPU come back from host memory.
    offload_proof.require("host_hits")
    # They get the same answers as before.
    offload_proof.require("answers")
