"""A model on the Hugging Face hub, or the copy of it in the hub's cache."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelInfo, constants, errors, hf_hub_download, snapshot_download
from tqdm.auto import tqdm

from foveal.errors import CheckpointError
from foveal.utils.notices import notice_once, stages

_SETTINGS = (".json", ".jinja")  # at the top of the repository
_checks_for_updates = ContextVar("checks_for_updates", default=False)


@contextmanager
def checking_for_updates() -> Iterator[None]:
    """Within this, the hub is asked for its latest commit even if one is cached."""
    token = _checks_for_updates.set(True)
    try:
        yield
    finally:
        _checks_for_updates.reset(token)


class HubModel:
    """`folder` has the settings, and is named for their commit. Other files come on request."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._outage: str | None = None
        self._has_asked = False
        self.files: frozenset[str] = frozenset()  # that the hub lists, if that is known
        wanted = "it" if revision is None else f"its revision {revision!r}"
        with _refusing(f"{name!r} is no folder, and the hub did not give {wanted}"):
            self.folder = self._settings()

    def provide(self, file: str) -> None:
        if not (self.folder / file).is_file():
            advice = self._other_commit_with(file)
            if not self._has_asked:
                with suppress(Exception):  # the cause of an outage is noted
                    self._latest()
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

    def _latest(self) -> ModelInfo:
        """A download would ask this too, but with no limit on the wait."""
        self._has_asked = True
        try:
            return HfApi().model_info(
                self._name, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except Exception as error:
            self._outage = _cause(error)
            raise

    def _settings(self) -> Path:
        try:
            cached = self._snapshot(self._revision, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            cached = None
        if cached and not constants.HF_HUB_OFFLINE and not _checks_for_updates.get():
            with suppress(OSError, ValueError):
                self.files = frozenset(json.loads(_listing_of(cached).read_bytes()))
            if self._has_settings(cached):
                return cached
        latest = None
        try:
            latest = self._latest()
            self.files = frozenset(file.rfilename for file in latest.siblings or ())
            is_current = cached and cached.name == latest.sha and self._has_settings(cached)
            folder = cached if cached and is_current else self._fetched(latest.sha, is_update=bool(cached))
        except Exception as error:
            lacks_settings = cached and latest and latest.sha == cached.name
            if cached is None or lacks_settings or isinstance(error, errors.RevisionNotFoundError):
                raise
            self._outage, self.files = _cause(error), frozenset()
            return cached
        with suppress(OSError):  # without it, the next start only has to ask again
            _listing_of(folder).parent.mkdir(parents=True, exist_ok=True)
            _listing_of(folder).write_text(json.dumps(sorted(self.files)))
        return folder

    def _has_settings(self, folder: Path) -> bool:
        """Another program may have cached only some of them, which takes the list of files to tell."""
        settings = (name for name in self.files if "/" not in name and name.endswith(_SETTINGS))
        return bool(self.files) and all((folder / name).is_file() for name in settings)

    def _fetched(self, commit: str | None, *, is_update: bool) -> Path:
        # On a thread that can be left behind: the client holds up Ctrl-C until its own threads have ended.
        pool = ThreadPoolExecutor(1, "foveal-hub")
        try:
            if is_update:  # The client moves a branch before it fetches, which could leave half a commit.
                pool.submit(self._snapshot, commit).result()
            return pool.submit(self._snapshot, self._revision).result()
        finally:
            pool.shutdown(wait=False)

    def _snapshot(self, revision: str | None, **options: Any) -> Path:
        patterns = [f"*{end}" for end in _SETTINGS]
        # A GGUF repository may have no settings, and the client warns where nothing matches.
        if self.files and not any(name.endswith(_SETTINGS) for name in self.files):
            patterns = ["README.md", ".gitattributes"]
        options |= {"allow_patterns": patterns, "ignore_patterns": "*/*", "tqdm_class": _NoBar}
        return Path(snapshot_download(self._name, revision=revision, **options))


def _listing_of(snapshot: Path) -> Path:
    """Where the names of a commit's files are kept."""
    return Path(constants.HF_ASSETS_CACHE, "foveal", snapshot.parents[1].name, f"{snapshot.name}.json")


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
