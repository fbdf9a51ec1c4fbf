"""Small generated WEKA traces with subagents, which fit a context of 4096 tokens."""

import json
from itertools import count
from random import Random

BLOCK = 64
MODEL = "generated"


def weka_trace(name, *, turns=12, seed=0):
    """A session whose prompt grows by a block or two a turn, with a subagent after every fourth."""
    random = Random(f"{name} {seed}")
    fresh = count(1)
    system = [next(fresh), next(fresh)]

    def turn(t, blocks):
        blocks += [next(fresh) for _ in range(random.randint(1, 2))]
        request = {"t": t, "type": "s", "model": MODEL, "in": len(blocks) * BLOCK + 8}
        return request | {"out": random.randint(4, 12), "hash_ids": list(blocks), "api_time": 0.5}

    history = system + [next(fresh) for _ in range(4)]
    requests, t = [], 0.0
    for number in range(turns):
        requests.append(turn(t, history))
        t += 1
        if number % 4 == 1:
            own = system + [next(fresh) for _ in range(2)]
            requests.append(
                {
                    "t": t,
                    "type": "subagent",
                    "agent_id": f"agent_{number}",
                    "subagent_type": "Explore",
                    "status": "completed",
                    "duration_ms": 1500,
                    "models": [MODEL],
                    "requests": [turn(t, own), turn(t + 1, own)],
                }
            )
            t += 2
    return {
        "id": name,
        "models": [MODEL],
        "block_size": BLOCK,
        "hash_id_scope": "local",
        "requests": requests,
    }


def write_traces(folder, traces=4, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(traces):
        (folder / f"trace_{number}.json").write_text(json.dumps(weka_trace(f"trace_{number}", **options)))
    return folder
