"""One run of lm-eval's evaluator, with our client in the place of its own. Worker only."""

import copy
import random
from collections.abc import Callable
from typing import Any

import lm_eval
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.loggers import EvaluationTracker
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI
from pydantic import JsonValue

from servegate.client.client import Body
from servegate.client.endpoint import Endpoint
from servegate.client.reply import Reply
from servegate.gates.accuracy.client import EvalClient
from servegate.gates.accuracy.data import content_hash
from servegate.gates.accuracy.measurement import LmEvalJob, LmEvalReport, PromptsBuilt
from servegate.gates.accuracy.task import Grader, examples, load_task
from servegate.record.masking import Masker
from servegate.record.verdict import Verdict, fault_error

_DEFINITION = (
    *("description", "doc_to_text", "doc_to_target", "doc_to_choice", "gen_prefix"),
    *("target_delimiter", "fewshot_delimiter", "filter_list", "metric_list", "process_results"),
)
_NAMED_IN_PROTOCOL = ("prompt", "messages", "model", "max_tokens", "stop")


class LmEvalRun:
    """Builds a task's prompts, waits for the endpoint, and reports each answer as it is graded."""

    def __init__(
        self, job: LmEvalJob, report: Callable[[LmEvalReport], None], await_endpoint: Callable[[], Endpoint]
    ) -> None:
        self._job = job
        self._report = report
        self._await_endpoint = await_endpoint
        self._masker = Masker(())
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        self._task = load_task(job.spec, job.data)
        self._grader = Grader(self._task, job.spec)
        self._chat = job.spec.api == "chat"
        self._model = (LocalChatCompletion if self._chat else LocalCompletionsAPI)(tokenizer_backend=None)
        self._model.generate_until = self._generate

    def run(self) -> None:
        name = self._task.task_name
        results = evaluate(
            self._model,
            {"tasks": {name: self._task}},
            limit=self._job.spec.limit,
            bootstrap_iters=0,
            apply_chat_template=self._chat,
            fewshot_as_multiturn=self._chat,
        )
        results = self._masker.record(results)
        samples = results.pop("samples")
        tracker = EvaluationTracker(output_path=str(self._job.output / "results.json"))
        tracker.general_config_tracker.model_name = self._model.model
        tracker.save_results_aggregated(results, samples)
        tracker.save_results_samples(name, samples[name])

    def _generate(self, instances: list[Any]) -> list[str]:
        """Called by lm-eval once every prompt is built."""
        if [instance.doc_id for instance in instances] != list(range(len(instances))):
            cause = f"task: {self._job.spec.task} needs several requests a question"
            raise fault_error(Verdict.CONFIG, cause)
        bodies = [self._body(instance) for instance in instances]
        # A task that cannot grade shows it now, and not after the server's start.
        self._grader.grade(instances[0], Reply(text="0"))
        protocol, total = self._protocol(bodies[0]), len(self._task.eval_docs)
        self._report(LmEvalReport(plan=PromptsBuilt(protocol=protocol, planned=len(bodies), total=total)))

        endpoint = self._await_endpoint()
        self._model.model = endpoint.model
        self._masker = Masker(endpoint.secrets)
        texts = [""] * len(instances)

        def answered(index: int, reply: Reply) -> None:
            texts[index] = self._grader.graded_text(reply)
            self._report(LmEvalReport(graded=self._grader.grade(instances[index], reply)))

        client = EvalClient(self._job, endpoint, beat=lambda: self._report(LmEvalReport()), answered=answered)
        client.run([body | {"model": endpoint.model} for body in bodies])
        return texts

    def _body(self, instance: Any) -> Body:
        prompt, settings = instance.args
        body: Body = self._model._create_payload(
            self._model.create_message([prompt]),
            generate=True,
            gen_kwargs=copy.deepcopy(settings),
            seed=self._job.spec.seed,
        )
        # An empty list reaches transformers' stop criterion, which needs at least one string.
        if not body["stop"]:
            del body["stop"]
        return body

    def _protocol(self, body: Body) -> dict[str, JsonValue]:
        spec, task = self._job.spec, self._task
        shots = task.config.num_fewshot
        data: dict[str, JsonValue] = {"questions": content_hash(task.eval_docs)}
        if shots:
            data["examples"] = content_hash(examples(task))
        rest = {name: value for name, value in body.items() if name not in _NAMED_IN_PROTOCOL}
        if rest["seed"] == spec.seed:
            del rest["seed"]
        return {
            "task": task.task_name,
            "definition": content_hash([{key: getattr(task.config, key) for key in _DEFINITION}]),
            "data": data,
            "shots": shots,
            "api": spec.api,
            "max_tokens": spec.max_tokens,
            "stop": body.get("stop", []),
            "filter": self._grader.filter,
            "metric": self._grader.metric,
            "gen_kwargs": rest,
            "seed": spec.seed,
            "lm_eval": lm_eval.__version__,
            **({"reasoning_fallback": True} if self._grader.reasoning_fallback else {}),
        }
