"""What a run leaves for its user: the saved model, two pictures and a verdict."""

from pathlib import Path

import torch
from torch import nn

from ...analysis.figures import draw_comparison, draw_curve, save
from ...models.image_model import ImageModel
from ...modules import copy_of
from ...pretrained.saved import CONFIG, WEIGHTS, can_be_saved, difference, fill, save_pretrained
from ...pretrained.tensors import read_safetensors, write_safetensors
from ...storage import atomic
from ..checkpoint import CURVE, Record, ValidationPoint
from .model.acceleration import Say
from .validation import Validation

COMPARISON = "before-after.png"


class Results:
    """``average`` is the moving average of the weights, which the run goes on changing."""

    def __init__(self, out: Path, record: Record, average: nn.Module, keeps_last: bool, say: Say) -> None:
        self.out, self.record, self.average, self.keeps_last, self.say = out, record, average, keeps_last, say
        self.folder = out / "model"
        if can_be_saved(average) and (change := difference(copy_of(average))):
            say(f"In this model, {change}. So the run saves its weights alone, for load_state_dict")

    def kept(self) -> ValidationPoint:
        return self.record.scores[-1] if self.keeps_last else self.record.best()

    def kept_model(self) -> nn.Module:
        path = self.folder / WEIGHTS
        return fill(copy_of(self.average), path, read_safetensors(path)[0])

    def publish(self) -> None:
        """Save the averaged weights if they are the ones to keep. A resumed run can repeat this from the checkpoint."""
        if self.kept().step != self.record.step:
            return
        if can_be_saved(self.average) and difference(copy_of(self.average)) is None:
            save_pretrained(copy_of(self.average), self.folder)  # a copy, because saving tries it in eval mode
        else:
            (self.folder / CONFIG).unlink(missing_ok=True)
            with atomic(self.folder / WEIGHTS) as partial:
                write_safetensors(partial, self.average.state_dict(), {"format": "pt"})

    @torch.no_grad()
    def conclude(self, kept: ImageModel, validation: Validation, device: torch.device) -> None:
        scores, baseline = self.record.scores, validation.bicubic_score()
        save(draw_curve([each.step for each in scores], [each.psnr for each in scores], baseline), self.out / CURVE)
        sample = next(iter(validation.samples()))
        output, original = sample.reference.matched(sample.output_of(kept, device).cpu())
        before = {"input": sample.input} if (bicubic := sample.bicubic()) is None else {"bicubic": bicubic}
        save(draw_comparison(before | {"trained": output, "original": original}), self.out / COMPARISON)
        self._give_verdict(baseline)

    def _give_verdict(self, bicubic: float | None) -> None:
        kept, start = self.kept(), self.record.scores[0]
        scores = {"bicubic": bicubic, "start": start.psnr, "last" if self.keeps_last else "best": kept.psnr}
        self.say("Validation PSNR: " + ", ".join(f"{name} {x:.3f} dB" for name, x in scores.items() if x is not None))
        if kept.step == 0:
            self.say(f"Nothing improved on the start, so {self.folder} holds the starting weights")
        else:
            is_worse = bicubic is not None and kept.psnr < bicubic and not self.keeps_last
            verdict = ", still worse than bicubic" if is_worse else ""
            self.say(f"{self.folder} holds the weights of step {kept.step}{verdict}")
