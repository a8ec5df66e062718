"""Models on the Hub: a name's commit, and the files that loading it takes."""

from pathlib import Path

from data_builders.errors import InputError

NEEDED = ("*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py")
SECOND_COPIES = ("original/*", "consolidated*", "onnx/*", "metal/*", "openvino/*")  # the weights in other formats
GATED = "For a gated model, accept its terms and set HF_TOKEN."


def current_commit(name: str, revision: str | None = None) -> str | None:
    """None for a local folder."""
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise InputError(f"{name} has no config.json. To start from a run's result, `export` it first.")
        return None
    import huggingface_hub

    try:
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
    except Exception as error:  # the Hub client's errors share no base class
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"`{name}` is neither a folder nor a Hub model that can be reached: {cause} {GATED}"
        ) from error
    return Path(config).parent.name


def download(name: str, commit: str | None, *, pickles: bool = False) -> Path:
    """The folder that holds the model."""
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    wanted = [*NEEDED, "*.bin"] if pickles else list(NEEDED)
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=wanted, ignore_patterns=list(SECOND_COPIES)
        )
    except Exception as error:  # the Hub client's errors share no base class
        raise InputError(f"Cannot fetch `{name}`: {' '.join(str(error).split())[:400]} {GATED}") from error
    return Path(folder)
