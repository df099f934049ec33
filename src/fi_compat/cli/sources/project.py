"""The project that is downloaded, and how an error in getting it is worded."""

from fi_compat.errors import InputError

PROJECT = "flashinfer-python"
BY_HAND = "or name a wheel, an sdist, a folder or a saved report"


def cannot_download(cause: str) -> InputError:
    return InputError(f"{PROJECT} cannot be downloaded: {cause}. Mend that, {BY_HAND}.")
