"""Chooses who watches a run."""

from rich.console import Console

from graftwork.algorithms.events import Observer
from graftwork.config.settings import Settings
from graftwork.report.page import ReportPage
from graftwork.report.progress import ProgressDisplay
from graftwork.report.trackers import TensorBoardTracker, WandbTracker


def observers_for(settings: Settings, console: Console) -> list[Observer]:
    """Call this before any weights load: a tracker that is missing or not logged in raises UserError here."""
    observers: list[Observer] = [ProgressDisplay(console), ReportPage()]
    if settings.report.tensorboard:
        observers.append(TensorBoardTracker())
    if settings.report.wandb:
        observers.append(WandbTracker(settings.report.wandb))
    return observers
