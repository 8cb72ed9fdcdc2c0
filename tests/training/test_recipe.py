import pytest
from msgspec.structs import replace
from torch import nn

import attnlayers as al
from attnlayers.training.checkpoint import differences
from attnlayers.training.overrides import parse_overrides
from attnlayers.training.recipe import load_recipe, shipped_recipes
from attnlayers.training.schemas import Finish, Schedule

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


def with_set(name, *texts):
    return load_recipe(name, parse_overrides(texts))


@al.register_model("typed-settings")
class TypedSettings(nn.Identity):
    def __init__(self, bias: bool = True, label: str = "", width: int = 1, eps: float | None = None, gain=1, flag=True):
        super().__init__()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("settings.bias=False", False),
        ("settings.bias=no", False),
        ("settings.flag=FALSE", False),
        ("settings.label=123", "123"),
        ("settings.label=None", "None"),
        ("settings.width=1e3", 1000),
        ("settings.eps=.001", 0.001),
        ("settings.eps=none", None),
        ("settings.gain=0.5", 0.5),
        ("optimizer.lr=.001", 0.001),
        ("optimizer.betas=(.9, .99)", (0.9, 0.99)),
        ("optimizer.clip=none", None),
        ("steps=1e3", 1000),
        ("data.scales=2", (2,)),
        ("data.skip_small=True", True),
        ("compile=False", False),
        (r"teacher=C:\data\new", r"C:\data\new"),
        (r'teacher="C:\temp\new"', r"C:\temp\new"),
        ("teacher=2027-01-02", "2027-01-02"),
        ("teacher=7#2", "7#2"),
        ('init=""', ""),
    ],
)
def test_a_value_is_read_by_its_keys_type(text, value):
    found = with_set("finetune", text, "model=typed-settings")
    for part in text.partition("=")[0].split("."):
        found = found[part] if isinstance(found, dict) else getattr(found, part)
    assert (found, type(found)) == (value, type(value))


def test_the_types_of_settings_come_from_the_starting_weights_too():
    assert with_set("finetune", "settings.kernel=none", "settings.depth=2e0").settings == {"kernel": "none", "depth": 2}


def test_one_weight_of_a_table_leaves_the_others():
    assert with_set("finetune", "loss.fourier=0.1").loss == {"l1": 1, "fourier": 0.1}
    assert with_set("finetune", "loss={fourier=0.1}").loss == {"fourier": 0.1}
    assert with_set("mlaan/x4-bundled", "finish.loss.fourier=0.1").finish.loss == {"l2": 1, "fourier": 0.1}
    resampling = with_set("finetune", "data.degradation=real", "real.resampling.box=0").real.resampling
    assert (resampling["box"], resampling["bicubic"]) == (0, 7)


@pytest.mark.parametrize(
    ("name", "texts", "message"),
    [
        ("finetune", "model=typed-settings settings.bias=maybe", "settings.bias cannot be 'maybe'"),
        ("finetune", "model=typed-settings settings.width=1.5", "settings.width cannot be '1.5'"),
        ("finetune", "steps=1.5", "at `steps`"),
        ("finetune", "steps=5 minutes=5", "either steps or minutes"),
        ("finetune", "finish.patch=64", "finish.patch has no effect without a finish.fraction"),
        ("finetune", "finish.fraction=0.2", "finish.fraction has no effect"),
        ("finetune", "discriminator.lr=0.1", "no effect without the adversarial loss"),
        ("finetune", "perceptual.model=resnet18", "no effect without the perceptual loss"),
        ("finetune", "data.prefer=edges", "no effect without data.draws"),
        ("mlaan/x4-real-bundled", "real.noise=0 real.grain=1", "real.grain has no effect"),
        ("lagan/paper", "loss.kind=hinge loss.penalty=1", "loss.penalty has no effect"),
    ],
)
def test_a_wrong_or_idle_override_is_refused(name, texts, message):
    with pytest.raises(ValueError, match=message):
        with_set(name, *texts.split())


def test_an_idle_key_in_a_file_is_refused_unless_an_override_made_it_idle(tmp_path):
    (tmp_path / "r.toml").write_text(f"{TEXT}[finish]\npatch = 16")
    with pytest.raises(ValueError, match=r"finish\.patch has no effect"):
        load_recipe(str(tmp_path / "r.toml"))
    assert len(with_set("mlaan/x4-bundled", "finish.fraction=0").phases()) == 1


def test_a_run_that_stored_idle_keys_resumes_without_them():
    recipe = load_recipe("finetune")
    for finish in (Finish(patch=64), Finish(fraction=0.5)):
        assert differences(replace(recipe, finish=finish), recipe) == []
    assert len(differences(replace(recipe, finish=Finish(fraction=0.5, patch=64)), recipe)) == 2


@pytest.mark.parametrize("key", ["settings.dim", "loss.l2"])
def test_an_override_of_what_an_argument_replaces_is_refused(key):
    with pytest.raises(ValueError, match=f"{key} has no effect"):
        al.train("finetune", "in", "out", model=nn.Identity(), loss=nn.L1Loss(), overrides={key: 1})


@pytest.mark.parametrize("name", shipped_recipes())
def test_no_shipped_recipe_has_an_idle_key(name):
    assert load_recipe(name).steps
