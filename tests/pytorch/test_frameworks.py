"""Training, saving and resuming under Trainer, accelerate and Lightning, beside the same job in plain PyTorch."""

import functools

import pytest

from support.frameworks import TOKENS, Job, flat, make_trainer, trained, with_accelerate, with_lightning, with_trainer
from support.torch_tools import NEEDS_CUDA, RECIPES, assert_same, distance, mxt, torch

# The frameworks advise on loaders and folders, and use what PyTorch has deprecated. Our own warnings stay errors.
pytestmark = pytest.mark.filterwarnings(r"ignore:::(lightning|transformers|accelerate|peft|torch|copyreg)")

FRAMEWORKS = {"Trainer": with_trainer, "accelerate": with_accelerate, "Lightning": with_lightning}
ON_CPU = [
    *(Job(recipe, precision) for recipe in RECIPES for precision in ("bf16", "bf16 weights")),
    *(Job(recipe, "bf16 weights", lora=True) for recipe in ("blockwise", "delayed")),
    Job("nvfp4", "bf16 weights"),
    Job(our_optimizer=False),
]
ON_CUDA = [
    Job("delayed", "fp16", "cuda"),
    Job("blockwise", "fp16", "cuda", our_scaler=True),
    Job("blockwise", "bf16 weights", "cuda"),
]
ON_CUDA_IN_FULL = [
    *(Job(recipe, "bf16", "cuda") for recipe in RECIPES),
    Job("current", "fp16", "cuda", lora=True),
    Job("bf16", "fp16", "cuda", our_optimizer=False, our_scaler=True),
]
JOBS = [
    *ON_CPU,
    *(pytest.param(job, marks=NEEDS_CUDA) for job in ON_CUDA),
    *(pytest.param(job, marks=[*NEEDS_CUDA, pytest.mark.full]) for job in ON_CUDA_IN_FULL),
]


def name(job):
    return "-".join(key if value is True else value for key, value in vars(job).items() if value).replace(" ", "_")


@pytest.fixture(scope="module")
def in_pytorch(tmp_path_factory):
    return functools.cache(lambda run, job: run(job, tmp_path_factory.mktemp("pytorch")))


@pytest.mark.parametrize("job", JOBS, ids=name)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_job_follows_pytorch_and_resumes_bit_for_bit(framework, job, tmp_path, in_pytorch):
    run = FRAMEWORKS[framework]
    unbroken, expected = run(job, tmp_path), in_pytorch(run, job.without_mixprec())
    assert_same(run(job, tmp_path, resumes=True), unbroken)
    start, plain_start = (flat(trained(each.model()).values()) for each in (job, job.without_mixprec()))
    error = distance(unbroken["masters"] - start, expected["masters"] - plain_start)
    assert 0 < error < {"bf16": 0.03, "nvfp4": 0.6}.get(job.recipe, 0.16)
    if job.precision == "fp16":
        assert unbroken["scaler"] == expected["scaler"]
        assert (unbroken["scaler"]["scale"], unbroken["scaler"]["_growth_tracker"]) == (2**15, 3)


def test_trainers_other_features_change_no_bit(tmp_path):
    """Evaluation comes between the steps, and the best checkpoint is loaded at the end."""
    job = Job("delayed", "bf16 weights")
    options = {
        "gradient_checkpointing": True,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "load_best_model_at_end": True,
    }
    with mxt.cached_weights():
        busy = with_trainer(job, tmp_path / "busy", metric_for_best_model="eval_loss", **options)
    assert_same(busy["state"], with_trainer(job, tmp_path / "plain")["state"])


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_run_changes_optimisers_at_a_checkpoint(ours_first, tmp_path):
    unbroken = with_trainer(Job(None, "fp32", our_optimizer=ours_first), tmp_path)
    resumed = with_trainer(Job(None, "fp32", our_optimizer=not ours_first), tmp_path, resumes=True)
    torch.testing.assert_close(resumed["masters"], unbroken["masters"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("lora", [False, True])
def test_what_trainer_saves_loads_without_mixprec(lora, tmp_path):
    job = Job("blockwise", "fp32", lora=lora)
    trainer = make_trainer(job, tmp_path, job.model())
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    if lora:
        base = Job(None, "fp32").model()
        loaded = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path / "saved").merge_and_unload()
        model = trainer.model.merge_and_unload()
    else:
        loaded, model = type(trainer.model).from_pretrained(tmp_path / "saved"), trainer.model
    assert not any(isinstance(module, mxt.Linear) for module in loaded.modules())
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))
    untrained, ours, plain = (each.eval()(TOKENS).logits for each in (Job(None, "fp32").model(), model, loaded))
    assert 0 < distance(ours, plain) < 0.1
    assert not torch.equal(plain, untrained)
