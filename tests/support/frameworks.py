"""One small fine-tuning job, written for Trainer, accelerate and Lightning as their users write it.

Each accumulates two batches, clips, and follows a schedule. It saves half-way, and can resume from there.
"""

import dataclasses
import functools
import itertools

import pytest

from support.torch_tools import mxt, torch

transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")

STEPS, ACCUMULATED, BATCH, MAX_NORM = 4, 2, 2, 0.25
# With so large an eps the update is in proportion to the gradient, and so shows a wrong scale or a missed clip.
ADAMW = {"lr": 0.5, "eps": 1.0, "weight_decay": 0.0}
TOKENS = torch.randint(24, (STEPS * ACCUMULATED * BATCH, 9), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


@dataclasses.dataclass(frozen=True)
class Job:
    recipe: str | None = "blockwise"  # None leaves PyTorch's layers.
    precision: str = "bf16"  # Or "fp16", both under autocast; or "bf16 weights" or "fp32", with none.
    device: str = "cpu"
    lora: bool = False
    our_optimizer: bool = True
    our_scaler: bool = False

    def without_mixprec(self):
        """bf16 weights would need masters, so PyTorch gets float32 ones."""
        precision = self.precision.removesuffix(" weights")
        return dataclasses.replace(self, recipe=None, precision=precision, our_optimizer=False, our_scaler=False)

    def model(self, overflows=False):
        """In fp16, `overflows` spoils the first gradient."""
        transformers.set_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 130, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=24, initializer_range=0.1, use_cache=False, **sizes)
        model = transformers.LlamaForCausalLM(config).bfloat16()
        if self.precision != "bf16 weights":
            model.float()
        if self.lora:
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
        model.to(self.device)
        if self.recipe:
            mxt.convert(model, self.recipe)
        if overflows and self.precision == "fp16":
            factors = itertools.chain([torch.inf], itertools.repeat(1))
            next(iter(trained(model).values())).register_hook(lambda gradient: gradient * next(factors))
        return model

    def optimizer(self, fused=True):
        """The optimiser's class and options.

        As with PyTorch's fused AdamW, a schedule advances after a skipped step.
        """
        return (mxt.AdamW, ADAMW) if self.our_optimizer else (torch.optim.AdamW, ADAMW | {"fused": fused})


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def flat(tensors):
    return torch.cat([tensor.detach().cpu().float().flatten() for tensor in tensors])


def outcome(model, optimizer, scaler):
    weights = trained(model)
    masters = flat(optimizer.state[weight].get("master", weight) for weight in weights.values())
    return {
        "weights": weights,
        "masters": masters,
        "state": optimizer.state_dict()["state"],
        "scaler": scaler and scaler.state_dict(),
    }


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def forget_accelerator():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def make_trainer(job, folder, model, **options):
    forget_accelerator()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        max_grad_norm=MAX_NORM,
        save_steps=STEPS // 2,
        use_cpu=job.device == "cpu",
        bf16=job.precision == "bf16",
        fp16=job.precision == "fp16",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **options,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # With more GPUs, Trainer would enlarge the batch and use DataParallel.
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=ROWS,
        eval_dataset=ROWS[:BATCH],
        optimizer_cls_and_kwargs=job.optimizer(),
        callbacks=[mxt.ScalingCallback()] if job.recipe in ("delayed", "nvfp4") else [],
    )
    if job.our_scaler:
        trainer.accelerator.scaler = mxt.GradScaler()
    return trainer


def with_trainer(job, folder, resumes=False, **options):
    trainer = make_trainer(job, folder, job.model(overflows=not resumes), **options)
    trainer.train(resume_from_checkpoint=resumes and str(folder / f"checkpoint-{STEPS // 2}"))
    return outcome(trainer.model, trainer.optimizer, trainer.accelerator.scaler)


def with_accelerate(job, folder, resumes=False):
    forget_accelerator()
    precision = "no" if job.precision == "bf16 weights" else job.precision
    accelerator = accelerate.Accelerator(
        cpu=job.device == "cpu", mixed_precision=precision, gradient_accumulation_steps=ACCUMULATED
    )
    if job.our_scaler:
        accelerator.scaler = mxt.GradScaler()
    model, (kind, options) = job.model(overflows=not resumes), job.optimizer()
    optimizer = kind(trained(model).values(), **options)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, schedule(optimizer), torch.utils.data.DataLoader(ROWS, BATCH)
    )
    if job.recipe in ("delayed", "nvfp4"):
        accelerator.register_for_checkpointing(mxt.ScalingState(model))
    half = len(loader) // 2
    if resumes:
        accelerator.load_state(folder)
    for count, rows in enumerate(accelerator.skip_first_batches(loader, half * resumes), 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(**rows).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if count == half and not resumes:
            accelerator.save_state(folder)
    return outcome(model, optimizer, accelerator.scaler)


@functools.cache
def _lightning_module():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, job, resumes):
            super().__init__()
            self.job, self.model = job, job.model(overflows=not resumes).train()
            if job.recipe in ("delayed", "nvfp4"):
                self.scaling = mxt.ScalingState(self.model)

        def training_step(self, rows):
            return self.model(**rows).loss

        def configure_optimizers(self):
            kind, options = self.job.optimizer(fused=False)  # Lightning cannot clip before PyTorch's fused one.
            optimizer = kind(trained(self).values(), **options)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"}}

    return lightning, Module


def with_lightning(job, folder, resumes=False):
    """Lightning resumes at the start of an epoch, so the job is two epochs of half the rows."""
    lightning, module = _lightning_module()
    precision = {"bf16": "bf16-mixed", "fp16": "16-mixed", "bf16 weights": "bf16-true"}[job.precision]
    ours = job.our_scaler and lightning.pytorch.plugins.MixedPrecision(precision, job.device, mxt.GradScaler())
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator=job.device,
        devices=1,
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=MAX_NORM,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"plugins": [ours]} if ours else {"precision": precision},
    )
    module = module(job, resumes)
    loader = torch.utils.data.DataLoader(ROWS[: len(ROWS) // 2], BATCH)
    trainer.fit(module, loader, ckpt_path=folder / "epoch=0.ckpt" if resumes else None)
    return outcome(module.model, trainer.optimizers[0], trainer.scaler)
