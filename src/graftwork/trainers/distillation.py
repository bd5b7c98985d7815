"""Distillation on data. On the student's own samples it is RL, with the advantages of rollouts/teacher_scores.py."""

from graftwork.engine import Engine, Example
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.evaluation import ExampleRows, mean_teacher_kl
from graftwork.trainers.splits import LazyRows
from graftwork.trainers.trainer import BatchOutcome, SftTrainer


class DistillTrainer(SftTrainer):
    def forward_backward(self, engine: Engine, rows: LazyRows[list[Example]]) -> BatchOutcome:
        own = engine.replicas.share(rows)
        result = engine.distill(own)
        return own, result, {"teacher_kl": result.loss}

    def evaluate(self, engine: Engine, rows: ExampleRows) -> Metrics:
        return mean_teacher_kl(engine, rows)
