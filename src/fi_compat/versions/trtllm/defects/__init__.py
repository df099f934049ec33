"""Every known defect of the trtllm functions, one record each."""

from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects.blackwell import BLACKWELL
from fi_compat.versions.trtllm.defects.data import DATA
from fi_compat.versions.trtllm.defects.formats import FP4, PER_TENSOR
from fi_compat.versions.trtllm.defects.routing import ROUTING
from fi_compat.versions.trtllm.defects.tuning import TUNING
from fi_compat.versions.trtllm.remedies import Action

DEFECTS = {each.id: each for each in (*ROUTING, *PER_TENSOR, *FP4, *DATA, *TUNING, *BLACKWELL)}


def affecting(call: Call, *actions: Action) -> list[Defect]:
    return [each for each in DEFECTS.values() if each.action in actions and each.affects(call)]
