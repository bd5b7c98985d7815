"""`verify` passes on every family, under every kind of parallelism."""

import os

import pytest
from harness.sizes import DENSE_FAMILIES, DISTINCT_FAMILIES

from graftwork import load_settings
from graftwork.planning.verify import TOLERANCE, verify

LAYOUTS = {"tp2": {"tp": 2}, "ep2": {"dp": 2, "ep": 2}, "pp2": {"pp": 2}, "fsdp": {"dp": 2, "fsdp": True}}
LAYOUTS |= {"cp2": {"cp": 2}, "cp2-tp2-sequence": {"cp": 2, "tp": 2, "sequence": True}}
CASES = [
    ("cp2-tp2-sequence", "lora"),
    pytest.param("cp2-tp2-sequence", "full", marks=pytest.mark.slow),
    pytest.param("cp2", "lora", marks=pytest.mark.slow),
    pytest.param("tp2", "lora", marks=pytest.mark.slow),
    pytest.param("ep2", "lora", marks=pytest.mark.slow),
    pytest.param("fsdp", "full", marks=pytest.mark.slow),
]
if os.environ.get("FAMILIES") == "all":  # test_gradients and test_kimi cover these on three families
    CASES += [("tp2", "full"), ("ep2", "full"), ("pp2", "lora")]


@pytest.mark.parametrize(("layout", "tuning"), CASES)
def test_verify_passes(model, layout, tuning):
    """All families in one job, since starting ranks takes longer than checking one."""
    families = [family for family in DISTINCT_FAMILIES if layout != "ep2" or family not in DENSE_FAMILIES]
    training = {"lora": {"targets": "*"}} if tuning == "lora" else {"tuning": tuning}
    verdicts = verify(
        *(load_settings(model=model(family), parallel=LAYOUTS[layout], **training) for family in families)
    )
    errors = {
        (family, kind): error
        for family, verdict in zip(families, verdicts, strict=True)
        for kind, error in verdict.errors.items()
    }
    assert {key: error for key, error in errors.items() if not error < TOLERANCE} == {}
    assert len(errors) > 10 * len(families)
