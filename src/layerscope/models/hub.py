"""Saying why a model could not be fetched."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors

from layerscope.errors import InputError

ADVICE = {
    errors.GatedRepoError: "it is gated. Accept its terms on the hub, and run `hf auth login`",
    errors.RevisionNotFoundError: "the hub has no such revision",
    errors.RepositoryNotFoundError: "it is not a folder, nor a hub model that you may read",
    errors.HFValidationError: "it is neither a folder nor a name on the hub",
    errors.LocalEntryNotFoundError: "the model hub is out of reach, and the model is not in the "
    "local cache. Check its full name (`owner/model`) and your network, or name a local folder",
}


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        advice = (str(error).splitlines() or [type(error).__name__])[0]
        if "trust_remote_code" in str(error):
            advice = "it runs its own code. If you trust it, set `model.trust_code: true`"
        cause: BaseException | None = error
        while cause:  # the libraries wrap the hub's errors in their own
            advice = next(
                (text for kind, text in ADVICE.items() if isinstance(cause, kind)), advice
            )
            cause = cause.__cause__ or cause.__context__
        raise InputError(f"the model {name} could not be loaded: {advice.rstrip('.')}.") from None
