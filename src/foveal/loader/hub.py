"""A model on the Hugging Face hub, or the copy of it in the hub's cache."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from tqdm.auto import tqdm

from foveal.errors import CheckpointError
from foveal.utils.notices import notice_once, stages

_SETTINGS = (".json", ".jinja")  # at the top of the repository


class HubModel:
    """`folder` has the settings, and is named for their commit. Other files come on request."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._outage: str | None = None
        self.files: frozenset[str] = frozenset()  # that the hub lists, if it could be asked
        wanted = "it" if revision is None else f"its revision {revision!r}"
        with _refusing(f"{name!r} is no folder, and the hub did not give {wanted}"):
            self.folder = self._settings(revision)

    def provide(self, file: str) -> None:
        if not (self.folder / file).is_file():
            advice = self._other_commit_with(file)
            if self._outage:  # the client would only keep trying
                raise CheckpointError(f"The cached copy of {self._name} lacks {file}: {self._outage}{advice}")
            stages.debug("Downloading %s of %s.", file, self._name)
            with _refusing(f"The hub did not give {file} of {self._name}", advice):
                hf_hub_download(self._name, file, revision=self.folder.name)
        elif self._outage and not constants.HF_HUB_OFFLINE:
            notice_once(f"The cached copy of {self._name} is used: {self._outage}")

    def _other_commit_with(self, file: str) -> str:
        """Its weights may not suit this commit's settings, so it is only offered."""
        others = [folder for folder in self.folder.parent.glob("*") if (folder / file).is_file()]
        if not others:
            return ""
        commit = max(others, key=lambda folder: (folder / file).lstat().st_mtime).name
        return f" Another commit is cached; --revision {commit} uses it."

    def _settings(self, revision: str | None) -> Path:
        only: dict[str, Any] = {"allow_patterns": [f"*{end}" for end in _SETTINGS], "ignore_patterns": "*/*"}
        download = partial(snapshot_download, self._name, revision=revision, tqdm_class=_NoBar, **only)
        try:
            cached = Path(download(local_files_only=True))
        except errors.LocalEntryNotFoundError:
            cached = None
        try:
            # `download` would ask this too, but with no limit on the wait.
            latest = HfApi().model_info(self._name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            if cached is None or isinstance(error, errors.RevisionNotFoundError):
                raise
            self._outage = _cause(error)
            return cached
        self.files = frozenset(file.rfilename for file in latest.siblings or ())
        if cached and cached.name == latest.sha and self.files:
            names = (name for name in self.files if "/" not in name)
            if all((cached / name).is_file() for name in names if name.endswith(_SETTINGS)):
                return cached
        # A GGUF repository may have no settings, and the client warns where nothing matches.
        if self.files and not any(name.endswith(_SETTINGS) for name in self.files):
            download = partial(download, allow_patterns=["README.md", ".gitattributes"])
        # On a thread that can be left behind: the client holds up Ctrl-C until its own threads have ended.
        pool = ThreadPoolExecutor(1, "foveal-hub")
        try:
            return Path(pool.submit(download).result())
        except Exception as error:
            if cached is None or cached.name == latest.sha:  # then the copy is known to lack settings
                raise
            _point_back(revision, cached)
            self._outage, self.files = _cause(error), frozenset()
            return cached
        finally:
            pool.shutdown(wait=False)


def _point_back(revision: str | None, snapshot: Path) -> None:
    """The client moves a branch before it fetches, so the next start would find half a commit."""
    reference = snapshot.parents[1] / "refs" / (revision or constants.DEFAULT_REVISION)
    with suppress(OSError):
        if reference.is_file():
            reference.write_text(snapshot.name)


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


@contextmanager
def _refusing(what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises several libraries' errors
        raise CheckpointError(f"{what}: {_cause(error)}{advice}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Ask for access on its page, and set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{constants.ENDPOINT} has no such model, or it is private and needs HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision."
    if isinstance(error, errors.HfHubHTTPError):
        return f"{constants.ENDPOINT} answered {error.response.status_code} {error.response.reason_phrase}."
    text = " ".join(str(error).split())[:300]
    # Releases of the client differ in which package these come from.
    is_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return f"the connection to {constants.ENDPOINT} failed ({text})." if is_transport else text
