"""The commits of a hub model. A run resolves each once, so that all its jobs load one model."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from layerscope.models.hub import explained
from layerscope.settings.sections import Model
from layerscope.storage.files import read_json
from layerscope.storage.series import Checkpoint

MAIN = "main"


@dataclass(frozen=True)
class Commits:
    by_revision: dict[str, str] = field(default_factory=dict)
    cache_files: list[Path] = field(default_factory=list)
    """Where the hub's local cache notes them. A newer download by any program changes these."""

    def model(self, spec: Model) -> Model:
        commit = self.by_revision.get(spec.revision or MAIN, spec.revision)
        return spec.model_copy(update={"revision": commit})

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return replace(
            checkpoint,
            commit=self.by_revision.get(checkpoint.revision or checkpoint.repository or ""),
        )


def read_commits(run_folder: Path) -> Commits:
    return Commits(read_json(run_folder / "run.json")["commits"])


def resolve(spec: Model, series: list[Checkpoint], loads_weights: bool) -> Commits:
    """Ask the hub, or its local cache if the hub is out of reach. Local models have no commits."""
    if spec.timm:
        from layerscope.models.timm_models import hub_source

        repository, own = hub_source(spec, loads_weights)
    else:
        is_folder = Path(spec.hf or ".").expanduser().is_dir()
        repository, own = None if is_folder else spec.hf, spec.revision
    wanted = {spec.revision or MAIN: (repository, own or MAIN)} if repository else {}
    for each in series:
        if name := each.repository or (repository and each.revision):
            wanted[name] = each.repository or str(repository), each.revision or MAIN
    found, cache = {}, spec.args.get("cache_dir") if spec.timm else None
    for name, (source, revision) in wanted.items():
        with explained(spec.timm or source):
            found[name] = _commit(source, revision, cache)
    return Commits(
        {name: commit for name, (commit, _) in found.items()},
        [file for _, file in found.values() if file.exists()],
    )


def _commit(repository: str, revision: str, cache: str | None) -> tuple[str, Path]:
    from huggingface_hub import constants, errors, hf_hub_download

    folder = Path(cache or constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    reference = folder / "refs" / revision
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision, reference
    try:
        file = hf_hub_download(repository, "config.json", revision=revision, cache_dir=cache)
    except errors.EntryNotFoundError:  # timm's weights may be cached without it
        if not reference.exists():
            raise
        return reference.read_text().strip(), reference
    return Path(file).parent.name, reference
