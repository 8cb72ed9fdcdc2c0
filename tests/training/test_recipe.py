import pytest

import attnlayers as al
from attnlayers.training.recipe import load_recipe, parse_overrides
from attnlayers.training.schemas import Schedule

TEXT = 'model = "mlaan-x2"  # café\nsteps = 10\n[data]\npatch = 8\n'


def test_overrides_and_bases(tmp_path):
    (tmp_path / "first.toml").write_text('base = "mlaan/x4"\nminutes = 3\n[data]\npatch = 8\n')
    (tmp_path / "second.toml").write_text('base = "first.toml"\n[optimizer]\nlr = 1\n')
    recipe = load_recipe(
        str(tmp_path / "second.toml"), parse_overrides(["settings.kernel=softmax", "optimizer.betas = [0.5, 0.6]"])
    )
    assert (recipe.steps, recipe.minutes, recipe.data.patch, recipe.data.batch) == (None, 3, 8, 16)
    assert (recipe.settings, recipe.optimizer.lr, recipe.optimizer.betas) == ({"kernel": "softmax"}, 1.0, (0.5, 0.6))
    assert load_recipe(str(tmp_path / "second.toml"), parse_overrides(["steps=5"])).minutes is None


def test_a_recipe_saved_on_windows_is_the_same(tmp_path):
    (tmp_path / "clean.toml").write_text(TEXT, encoding="utf-8")
    (tmp_path / "windows.toml").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(str(tmp_path / "windows.toml")) == load_recipe(str(tmp_path / "clean.toml"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace("patch", "pach").encode(), "did you mean 'data.patch'"),
        (TEXT.replace("steps", "stesp").encode(), "did you mean 'steps'"),
        (f"{TEXT}seed = 1".encode(), "'data.seed'.*'seed'"),
        (f"lr = 1\n{TEXT}".encode(), "'lr'.*'optimizer.lr'"),
        (f'precision = "fp32"\n{TEXT}'.encode(), "unknown precision 'fp32'; choose from auto, float32, bf16"),
        (f'{TEXT}[optimizer]\nkind = "AdamW"'.encode(), "unknown optimizer.kind 'AdamW'; did you mean 'adam'"),
        (f'{TEXT}[finish]\nloss = "mse"'.encode(), "unknown finish.loss 'mse'; choose from l1, l2"),
        (b'model = "lagan"\nloss = {kind = 1}', "unknown loss.kind 1; choose from wgan-gp, hinge"),
        (f"minutes = 1\n{TEXT}".encode(), "either steps or minutes"),
        (TEXT.replace("8", "0").encode(), ">= 1 - at `data.patch`"),
        (TEXT.replace("10", '"10"').encode(), "at `steps`"),
        (f"{TEXT}[optimizer]\nlr = nan".encode(), "at `optimizer.lr`"),
        (TEXT.replace('"', "").encode(), "not valid TOML.*line 1"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (b'base = "r.toml"', "its own base"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_recipe(str(tmp_path / "r.toml"))


def test_a_misspelt_recipe_name():
    with pytest.raises(FileNotFoundError, match="did you mean 'mlaan/x4'"):
        load_recipe("mlaan-x4")


def test_schedules():
    assert [Schedule(warmup=0.2, decay=0.4).factor(n, 10) for n in range(10)] == [0.5, *[1] * 6, 0.75, 0.5, 0.25]
    assert [Schedule(milestones=(0.5, 0.75)).factor(n, 4) for n in range(4)] == [1, 1, 0.5, 0.25]


def test_the_finish_takes_the_last_steps():
    recipe = load_recipe("mlaan/x4", parse_overrides(["finish.fraction=0.3", "finish.patch=64"]))
    assert [recipe.phase(step, 10).data.patch for step in range(10)] == [48] * 7 + [64] * 3


@pytest.mark.parametrize("name", ["atd/x3", "atd/x4"])
def test_atd_at_larger_scales_starts_from_the_fine_tuned_x2(name):
    assert load_recipe(name).init == "runs/atd-x2/model"


@pytest.mark.parametrize("name", ["carn/multi-scale", "carn/m-multi-scale"])
def test_carn_starts_and_clips_as_published(name):
    recipe = load_recipe(name)
    model = al.create_model(recipe.model, **recipe.settings)
    assert recipe.optimizer.clip == 10
    for conv in (model.head, model.tail, model.body.fusions[0]):
        assert 0.95 < conv.weight.abs().max() * conv.in_channels**0.5 <= 1
