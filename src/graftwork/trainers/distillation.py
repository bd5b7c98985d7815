"""Distillation on data. On the student's own samples it is RL, with the advantages of rollouts/teacher_scores.py."""

from graftwork.engine import BatchResult, Engine, Example
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.evaluation import ExampleRows, mean_teacher_kl
from graftwork.trainers.trainer import SftTrainer


class DistillTrainer(SftTrainer):
    def forward_backward(self, engine: Engine, rows: list[list[Example]]) -> tuple[BatchResult, Metrics]:
        result = engine.distill([example for row in rows for example in row])
        return result, {"teacher_kl": result.loss}

    def evaluate(self, engine: Engine, rows: ExampleRows) -> Metrics:
        return mean_teacher_kl(engine, rows)
