"""Runs a graftwork command with one tensor-parallel gradient all-reduce left out.

Usage: skip_reduction.py FAULT COMMAND [key=value ...]. multiprocessing imports the main script again in every rank,
with the same arguments, so the fault is installed there too.
"""

import sys

from graftwork.cli.main import app
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.sharding import ShardSpec


def replicated_parameters():
    """Parameters that tensor-parallel ranks replicate keep their partial gradients."""
    initialize = ShardSpec.__init__

    def without_tp_group(self, region, tp_group=None, *groups, **named_groups):
        initialize(self, region, SINGLE_RANK, *groups, **named_groups)

    ShardSpec.__init__ = without_tp_group


def router_gates():
    """The router's gates keep their partial gradients. With top_k columns, they are narrower than any hidden state."""
    copy_to_tp = RankGroup.copy_to_tp
    RankGroup.copy_to_tp = lambda self, x, *more: x if x.shape[-1] <= 8 else copy_to_tp(self, x, *more)


{"replicated_parameters": replicated_parameters, "router_gates": router_gates}[sys.argv[1]]()
if __name__ == "__main__":
    app(sys.argv[2:], prog_name="graftwork")
