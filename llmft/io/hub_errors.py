"""Explains a failure of the Hugging Face Hub: what went wrong, and how to fix it.

Each `explain_` function returns the end of a message. The caller starts it with the recipe key or option at fault.
"""

from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

LOG_IN = "run `hf auth login` or set HF_TOKEN"
LOG_IN_TO_WRITE = "Run `hf auth login` with a write token, or set HF_TOKEN to one."


def explain_download(error: BaseException, page: str, revision_key: str, other_fix: str) -> str:
    """Says why a model, tokenizer or data set did not load.

    `page` is its address on the Hub: `org/name`, or `datasets/org/name`. If the Hub did not refuse the request, the
    result is the error's own text, followed by `other_fix`.
    """
    for cause in _causes(error):
        if isinstance(cause, GatedRepoError):
            return f"it is gated. Accept its terms at https://huggingface.co/{page}, then {LOG_IN}."
        if isinstance(cause, RevisionNotFoundError):
            return f"the Hub has no such revision. Check {revision_key}."
        if isinstance(cause, RepositoryNotFoundError):
            return (
                "it is neither a local folder nor a repository that the Hub shows you. Check the spelling; for a "
                f"private one, {LOG_IN}."
            )
    return f"{_on_one_line(error)}. {other_fix}"


def find_outage(error: BaseException) -> BaseException | None:
    """Returns the cause that shows that the Hub gave no answer, if any. `datasets` reports that as a missing file."""
    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError) and (cause.response.status_code == 429 or cause.response.is_server_error):
            return cause
    return next((cause for cause in _causes(error) if isinstance(cause, ConnectionError)), None)


def explain_outage(error: BaseException) -> str:
    """Says why a file that is not in the cache could not be fetched, when the Hub gave no answer."""
    cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
    if isinstance(cause, HfHubHTTPError):
        return f"it answers with status {cause.response.status_code}. Try again later, or name a local folder."
    return f"{_on_one_line(cause)}. Check the spelling, the connection and HF_HUB_OFFLINE, or name a local folder."


def explain_upload(error: BaseException, endpoint: str) -> str:
    """Says why a push to the Hub at `endpoint` failed."""
    if isinstance(error, HfHubHTTPError):
        if error.response.status_code == 401:
            return f"the Hub does not accept the token. {LOG_IN_TO_WRITE}"
        if error.response.status_code == 403:
            detail = error.server_message or "forbidden"
            return f"the token may not write there ({detail}). Check the user's name. {LOG_IN_TO_WRITE}"
    return f"{_on_one_line(error)}. Check the connection to {endpoint}, and try again."


def _causes(error: BaseException) -> list[BaseException]:
    """Returns the error and its chain of causes, since transformers and datasets wrap the Hub's errors in theirs."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def _on_one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:500].rstrip(". ")
