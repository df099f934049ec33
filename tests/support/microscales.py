"""The microscaled formats from their definitions, by lookup. Shares no code with fi_compat."""

import torch

FP8 = torch.float8_e4m3fn
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def decoded(values, scales):
    """Return fp32 [rows, K]. Bytes are FP4 values, or E8M0 scales. The global scale is 1."""
    if values.dtype == torch.uint8:
        table = torch.tensor([*_FP4, *(-each for each in _FP4)], device=values.device)
        pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], 1)
        values = pairs.index_select(0, values.flatten().int())
    is_e8m0 = scales.dtype == torch.uint8
    size, scales = (32, 2.0 ** (scales.float() - 127)) if is_e8m0 else (16, scales.float())
    values = values.float()
    return (values.view(*scales.shape, size) * scales[..., None]).flatten(1)


def encoded(values, format):
    """Quantise fp32 [rows, K]. NVFP4 has a global scale of 1."""
    size = 32 if format == "mxfp8" else 16
    groups = values.float().view(len(values), values.shape[1] // size, size)
    largest = groups.abs().amax(-1)
    if format == "mxfp8":
        exponents = (largest / 448).log2().ceil().clamp(-126, 127)
        values = (groups / 2.0 ** exponents[..., None]).clamp(-448, 448).to(FP8)
        return values.flatten(1), (exponents + 127).to(torch.uint8)
    scales = (largest / 6).clamp_max(448).to(FP8)
    sizes = (groups.abs() / scales.float()[..., None]).nan_to_num(0, 0).flatten(1)
    table = torch.tensor(_FP4, device=values.device)
    below, above = (
        torch.bucketize(sizes, (table[:-1] + table[1:]) / 2, right=right) for right in (False, True)
    )
    codes = torch.where(below % 2 == 0, below, above) + 8 * (values < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales


def rounded(values, format, global_scale=1.0):
    return decoded(*encoded(values.float() / global_scale, format)) * global_scale


def swizzled_places(rows, groups):
    """Where each scale of a matrix lies in FlashInfer's 128 x 4 layout, by SfLayoutDecl.h."""
    row, group = torch.arange(rows)[:, None], torch.arange(groups)
    tile = row // 128 * (groups // 4) + group // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
