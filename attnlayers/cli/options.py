"""What several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from ..models.network import Network

MODEL_HELP = "A catalogue name, a Hub id, a saved model's folder, or an official .pth or .safetensors file."
Device = Annotated[str, Option(help="cpu, cuda, cuda:1 or mps. auto takes a GPU if there is one.")]


def load_model(name: str, device: str, scale: int | None = None) -> "Network":
    import torch

    from ..pretrained.loading import from_pretrained

    model = from_pretrained(name, scale=scale)
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    return model.to(device)
