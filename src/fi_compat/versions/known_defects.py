"""The defects of both of FlashInfer's MoE families, for reports and docs/defects.md."""

from fi_compat.versions.cutlass import defects as cutlass
from fi_compat.versions.defect import DefectRecord
from fi_compat.versions.trtllm import defects as trtllm

DEFECTS: dict[str, DefectRecord] = {**trtllm.DEFECTS, **cutlass.DEFECTS}
