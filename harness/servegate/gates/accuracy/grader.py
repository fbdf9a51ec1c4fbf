"""Has lm-eval grade one answer at a time, so that an evaluation can end early. Worker only."""

import dataclasses
import difflib
from typing import Any

from servegate.client.reply import Reply
from servegate.gates.accuracy.measurement import Answer
from servegate.gates.accuracy.messages import Graded
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import Verdict, fault_error

_PREFERRED_FILTER = "flexible-extract"


class Grader:
    """Applies a task's filters and its gated metric to a reply."""

    def __init__(self, task: Any, spec: AccuracyTask) -> None:
        self._task = task
        self._spec = spec
        self._filters = {ensemble.name: ensemble for ensemble in task._filters}
        self.filter = self._gated_filter()
        self.metric = self._gated_metric()
        self.reasoning_fallback = bool((task.config.metadata or {}).get("reasoning_fallback"))

    def graded_text(self, reply: Reply) -> str:
        return reply.text or (reply.reasoning if self.reasoning_fallback else "")

    def grade(self, instance: Any, reply: Reply) -> Graded:
        # lm-eval fills in the instance itself later, for its own files.
        copy = dataclasses.replace(instance, resps=[self.graded_text(reply)], filtered_resps={})
        correct = {}
        for name, ensemble in self._filters.items():
            ensemble.apply([copy])
            correct[name] = self._is_correct(copy.doc, copy.filtered_resps[name])
        question = copy.doc.get("question")
        answer = Answer(
            index=copy.doc_id,
            question=question if isinstance(question, str) else str(self._task.doc_to_text(copy.doc)),
            target=str(self._task.doc_to_target(copy.doc)).rpartition("#### ")[2],
            text=reply.text,
            extracted=str(copy.filtered_resps[self.filter]),
            correct=correct[self.filter],
            reasoning=reply.reasoning,
            past_stop=reply.past_stop or "",
            finish_reason=reply.finish_reason,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            truncated=reply.truncated(self._spec.max_tokens),
            empty=not reply.text.strip(),
        )
        return Graded(answer=answer, correct=correct)

    def _is_correct(self, doc: dict[str, Any], extracted: object) -> bool:
        value = self._task.process_results(doc, [extracted]).get(self.metric)
        if value not in (0, 1):
            cause = f"task: {self._spec.task} does not mark answers right or wrong, so it cannot be gated"
            raise fault_error(Verdict.CONFIG, cause, evidence=f"{self.metric} gave {value!r}")
        return bool(value)

    def _gated_filter(self) -> str:
        names: list[str] = list(self._filters)
        wanted = self._spec.filter
        if wanted is None:
            return _PREFERRED_FILTER if _PREFERRED_FILTER in names else names[0]
        if wanted not in names:
            (nearest,) = difflib.get_close_matches(wanted, names, n=1, cutoff=0)
            cause = f"filter: {self._spec.task} has no filter {wanted}, only {', '.join(names)}"
            raise fault_error(Verdict.CONFIG, cause, advice=f"Did you mean {nearest}?")
        return wanted

    def _gated_metric(self) -> str:
        aggregations, higher = self._task.aggregation(), self._task.higher_is_better()
        for metric, aggregation in aggregations.items():
            if getattr(aggregation, "__name__", None) in ("mean", "nanmean") and higher.get(metric):
                return str(metric)
        cause = f"task: {self._spec.task} is not scored by its share of right answers, so it cannot be gated"
        raise fault_error(Verdict.CONFIG, cause, evidence=f"its metrics: {', '.join(aggregations)}")
