"""What fi_compat does about a defect."""

import enum


class Action(enum.Enum):
    """What a remedy means for the plan."""

    ROUTE_OUTSIDE = enum.auto()
    """Rules out native routing."""
    OUTSIDE_UNLESS_NAMED = enum.auto()
    """`auto` leaves native routing. Where that is asked for by name, it runs with a warning."""
    AVOID_KERNEL = enum.auto()
    """Rules out the kernel, whoever routes."""
    MEND = enum.auto()
    """The backend changes the call, and the plan lists a workaround."""
    ROUTINE = enum.auto()
    """Handled on every build at no cost, so plans do not mention it."""
    CHECK = enum.auto()
    """It depends on the weights' values, so no plan lists it. The self-check looks for it."""


@enum.unique
class Remedy(enum.Enum):
    OUR_ROUTER = Action.ROUTE_OUTSIDE, "our router selects the experts"
    OUR_SCALING = Action.ROUTE_OUTSIDE, "our router selects the experts and scales their weights"
    OUR_INPUT_WEIGHT = Action.ROUTE_OUTSIDE, "our router selects the expert and scales its input"
    OUR_ROUTER_BY_DEFAULT = Action.OUTSIDE_UNLESS_NAMED, "our router selects the experts"
    BLOCK_KERNEL = (
        Action.AVOID_KERNEL,
        "the block kernel runs these weights, with each block given its tensor's scale",
    )
    OTHER_BACKEND = Action.AVOID_KERNEL, "Triton runs the layer"

    BF16_IN_FP32 = Action.MEND, "bf16 logits are packed into the front of an fp32 buffer"
    BF16_LOGITS = Action.MEND, "the logits are passed as bf16"
    ENUM_MEMBER = Action.MEND, "activation_type is passed as an enum member"
    PAD_HIDDEN = (
        Action.MEND,
        "`prepare` pads the hidden size with zeros; Triton runs a drop-in call",
    )
    CHUNK_BY_ROWS = Action.MEND, "long batches run in chunks", "of intermediate values"
    CHUNK_BY_INPUT = Action.MEND, "long batches run in chunks", "of input"
    CLEAR_ZEROS = (
        Action.MEND,
        "zero tokens are cleared afterwards; dead blocks are muted in `down` instead, or for a "
        "drop-in call their rows are computed again",
    )
    COPY_OUTPUT = Action.MEND, "the result is copied into `output`"
    NO_TUNING = Action.MEND, "the call is kept out of autotuning"
    ROW_MAJOR = Action.MEND, "`prepare` packs MajorK; a drop-in call stays untuned, with a warning"
    NO_PDL = Action.MEND, "programmatic dependent launch is turned off, whatever enable_pdl says"
    REPEAT_TOKENS = Action.MEND, "a short batch's tokens are repeated until the buffers are larger"
    TRIM_CACHE = Action.MEND, "the autotuner's cache of keys is emptied at intervals"
    NO_TILE_64 = Action.MEND, "tiles of 64 rows are not tuned, and a small layer takes another size"
    NO_TILE_192 = Action.MEND, "tiles of 192 rows are not used"
    UNPAIRED_TILES = (
        Action.MEND,
        "only tile sizes with no paired kernel are used: 8 rows, or up to 32 for per-tensor FP8",
    )
    SPARE_ELEMENT = (
        Action.MEND,
        "the route map gets a spare element where needed, which costs host time in eager calls",
    )

    MERGE_DUPLICATES = Action.ROUTINE, "duplicates are merged before the call"
    ZERO_BIAS = Action.ROUTINE, "a bias of zeros is passed"
    CHUNK_BY_TILES = Action.ROUTINE, "long batches run in chunks"
    SKIP_CALL = Action.ROUTINE, "FlashInfer is not called"
    COPY_INPUT = Action.ROUTINE, "tensors that are not contiguous are copied first"
    NO_PDL_WHEN_LONG = (
        Action.ROUTINE,
        "programmatic dependent launch is off above 8192 tokens, unless enable_pdl is given",
    )
    REACH_EVERY_TILE = Action.ROUTINE, "the self-check runs a batch for each tile size, at load"
    NOT_NEEDED = Action.ROUTINE, "none is needed"

    AIM_SELF_CHECK = (
        Action.CHECK,
        "the self-check runs the experts with tiny scales, and Triton takes a layer that fails",
    )

    def __init__(self, action: Action, text: str, what_is_bounded: str = "") -> None:
        self.action, self.text = action, text
