"""Creating Hub repositories and committing files to them. They are private unless the user asks otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Literal

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from spatialcontext.console import logger
from spatialcontext.errors import OutputConflictError, Refusal, ResourceError
from spatialcontext.hub.cards import MODEL_ID_PLACEHOLDER
from spatialcontext.pretrained import is_checkpoint_file, list_checkpoint_files
from spatialcontext.runs.directory import FINAL, Run, SplitId

SPACE_PREFIXES = ("models/", "spatialcontext/", "examples/example-")  # A push replaces all files that have one.
RepoType = Literal["model", "space"]


def read_checkpoint_files(directory: Path) -> dict[str, Path | bytes]:
    """Return the checkpoint's files by relative name: the paths of the weights, and the content of the others.

    The content is read now, because another job may replace those files during the upload.
    """
    return {
        path.relative_to(directory).as_posix(): path if path.suffix == ".safetensors" else path.read_bytes()
        for path in list_checkpoint_files(directory)
    }


@contextmanager
def _translate_hub_errors(action: str, hint: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # The client raises its own errors, its HTTP library's and the operating system's.
        if isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.PAYMENT_REQUIRED:
            hint = "The Hub requires a paid plan or more storage for this. The token is not the cause."
        cause = " ".join(str(error).split())[:300]
        raise ResourceError(f"Could not {action} ({cause}). {hint}") from None


def _is_managed_file(name: str, repo_type: RepoType) -> bool:
    """Return whether a push may delete the remote file `name`. Other files belong to the user."""
    return name.startswith(SPACE_PREFIXES) if repo_type == "space" else is_checkpoint_file(name)


class HubUploader:
    """Uploads the final model to the repository `name`, and fold K to `name`-fold-K."""

    def __init__(self, name: str, public: bool) -> None:
        self.name = name
        self.public = public
        self.api = HfApi()
        self._repo_ids: dict[str, str] = {}  # By name, for the repositories that are known to be writable.

    def _get_repository_name(self, split_id: SplitId) -> str:
        return self.name if split_id == FINAL else f"{self.name}-fold-{split_id}"

    def _get_visibility(self, repo_id: str, repo_type: RepoType) -> str | None:
        """Return the repository's visibility, or None if the token can see no such repository.

        A protected Space has `private=True` and a public app, so only its `visibility` field is reliable.
        """
        try:
            if repo_type == "space":
                return self.api.space_info(repo_id, expand=["visibility"]).visibility or "of unknown visibility"
            return "private" if self.api.model_info(repo_id).private else "public"
        except RepositoryNotFoundError:
            return None

    def _validate_visibility(self, repo_id: str, repo_type: RepoType, visibility: str) -> None:
        if not self.public and visibility != "private":
            consequence = ", so anyone may be able to use its app" if repo_type == "space" else ""
            raise OutputConflictError(
                f"{repo_id} exists and is {visibility}{consequence}. Make it private, choose another id, or pass "
                "--public."
            )
        if self.public and visibility == "private":
            raise OutputConflictError(
                f"{repo_id} exists and is private, and --public would also publish its whole history. Make it public "
                "in its settings on the Hub, choose another id, or omit --public."
            )

    def _create_repository(self, repo_id: str, repo_type: RepoType) -> str | None:
        """Create the repository and return None or, if a concurrent job just created it, return its visibility."""
        space_sdk = "gradio" if repo_type == "space" else None
        try:
            self.api.create_repo(repo_id, private=not self.public, repo_type=repo_type, space_sdk=space_sdk)
        except HfHubHTTPError as error:
            is_conflict = error.response.status_code == HTTPStatus.CONFLICT
            if is_conflict and (visibility := self._get_visibility(repo_id, repo_type)):
                return visibility
            raise
        return None

    def ensure_repository(self, name: str, repo_type: RepoType = "model") -> str:
        """Create the repository `name`, or check its visibility and the token's write access. Return its full id."""
        if name in self._repo_ids:
            return self._repo_ids[name]
        if get_token() is None:
            raise ResourceError(
                "Pushing needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN."
            )
        with _translate_hub_errors(f"write to {name} on the Hub", "Check the id, and that your token may write there."):
            repo_id = name if "/" in name else f"{self.api.whoami()['name']}/{name}"
            # A token may have write access to one repository without the permission to create any.
            visibility = self._get_visibility(repo_id, repo_type) or self._create_repository(repo_id, repo_type)
            if visibility is not None:
                self._validate_visibility(repo_id, repo_type, visibility)
                self.api.auth_check(repo_id, repo_type=repo_type, write=True)
        self._repo_ids[name] = repo_id
        return repo_id

    def ensure_repositories(self, split_ids: Sequence[SplitId]) -> None:
        """Call `ensure_repository` for each of `split_ids`, so that an error comes before any training or upload."""
        for split_id in split_ids:
            self.ensure_repository(self._get_repository_name(split_id))

    def upload_files(self, repo_id: str, files: Mapping[str, Path | bytes], repo_type: RepoType = "model") -> None:
        """Add `files` and delete an earlier push's other files in one commit, so that two models are never mixed."""
        operations: list[CommitOperation] = [CommitOperationAdd(name, content) for name, content in files.items()]
        with _translate_hub_errors(f"upload to {repo_id}", "Nothing is lost: repeat it with `spatialcontext push`."):
            remote_names = self.api.list_repo_files(repo_id, repo_type=repo_type)
            stale_names = [name for name in remote_names if name not in files and _is_managed_file(name, repo_type)]
            operations += map(CommitOperationDelete, stale_names)
            self.api.create_commit(
                repo_id, operations, commit_message="Upload with spatialcontext", repo_type=repo_type
            )
        logger.info(f"Pushed {repo_id}.")

    def push_checkpoint(self, directory: Path, split_id: SplitId) -> str:
        """Upload the checkpoint in `directory`, with the repository's id in its card. Return that id."""
        repo_id = self.ensure_repository(self._get_repository_name(split_id))
        files = read_checkpoint_files(directory)
        if isinstance(card := files.get("README.md"), bytes):
            files["README.md"] = card.replace(MODEL_ID_PLACEHOLDER.encode(), repo_id.encode())
        self.upload_files(repo_id, files)
        return repo_id

    def try_push_checkpoints(self, run: Run, split_ids: Sequence[SplitId]) -> None:
        """Push the checkpoints of `split_ids`. A failure is logged as a warning, so that training continues."""
        for split_id in split_ids:
            try:
                with run.get_lock("push"):  # Of two jobs, the one that reads the files last also uploads last.
                    self.push_checkpoint(run.get_checkpoint_path(split_id), split_id)
            except Refusal as error:
                logger.warning(str(error))
