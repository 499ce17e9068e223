"""Functions that train and do not yield. Each of their steps ends at an optimizer's."""

import copy
import time

import pytest
import torch
from runs import place
from torch import nn
from torch.nn import functional as F

import gm
from gm.run.runner import Runner
from gm.run.scores.follow import Scores


def fitting(change=None):
    model = gm.seeded(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)))

    def fit(x):
        start, groups = time.time(), [model[0], model[2]] if change in ("two", "two decay") else [model]
        decays = [0.01, 0.02 if change in ("decay", "two decay") else 0.01][-len(groups) :]
        optimizers = [
            torch.optim.AdamW(each.parameters(), weight_decay=d) for each, d in zip(groups, decays, strict=True)
        ]
        for step, batch in enumerate(x.split(8)):
            model.zero_grad()
            for part in batch.split(4 if change == "in parts" else 8):
                (
                    F.mse_loss(model(part), part[:, :2], reduction="sum")
                    / (17 if (change, step) == ("loss", 2) else 16)
                ).backward()
            for optimizer in optimizers:
                optimizer.step()
            with torch.no_grad():
                score = model(x).square().mean().item()
        return {"score": score * (1.001 if change == "score" else 1), "speed": round(4 / (time.time() - start), 3)}

    return fit, gm.randn(32, 8)


def test_each_update_ends_a_step(changed):
    case = changed(fitting)
    assert case.recorded[0]["warnings"] == []
    for refactor in ("in parts", "two"):
        assert case.quickly(refactor, deep=True)["status"] == "pass"
    assert place(case.quickly("decay")) == ("fail", "model", 0, "update")
    assert case.quickly("two decay")["where"] == "2.weight"
    assert place(case.quickly("loss")) == ("fail", "model", 2, "forward")
    result = case.quickly("score")
    assert (*place(result), result["where"]) == ("fail", "model", 3, "forward", "score")
    with case.project.entered():
        assert gm.lookup("case").expected["speed"] is None


def building(change=None):
    model = gm.seeded(nn.Linear(8, 16))

    def fit(x):
        norm, average = nn.BatchNorm1d(16, momentum=0.11 if change == "momentum" else 0.1), copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in x:
            optimizer.zero_grad()
            losses = (model(batch) + norm(model(batch)).detach()).square().mean(1)
            if change == "logged":
                torch.autograd.grad(losses.mean(), model.weight, retain_graph=True)
            losses.backward(torch.full((8,), 1 / 8)) if change == "weighted" else losses.mean().backward()
            optimizer.step()
            average.weight.data.lerp_(model.weight.data, 0.11 if change == "average" else 0.1)
        if change == "rounded":
            model.weight.data.copy_(model.weight.data.bfloat16())
        return model

    return fit, gm.randn(3, 8, 8)


def test_what_a_function_builds_and_what_follows_its_last_step(changed):
    case = changed(building)
    for refactor in ("logged", "weighted"):
        assert case.quickly(refactor, deep=True)["status"] == "pass"
    assert case.quickly("momentum")["where"] == "BatchNorm1d.running_mean"
    assert case.quickly("average")["where"] == "Linear.weight"
    assert place(case.quickly("rounded")) == ("fail", "precision", 2, "update")


def test_a_golden_from_before_there_were_such_steps_passes_until_it_gets_them(changed, monkeypatch):
    def build(change):
        fit, x = fitting(change)
        return lambda x: fit(x)["score"], x

    with monkeypatch.context() as earlier:
        earlier.setattr(Runner, "_may_train", False)
        earlier.setattr(Scores, "added_to", lambda _, outputs: outputs)
        case = changed(build, allow="stateful")
    result = case.result(False, "--deep")
    assert result["status"] == "pass"
    assert any("gm regenerate" in warning for warning in result["warnings"])
    assert case.result("score")["status"] == "fail"
    case.use(False).record()
    assert place(case.quickly("decay")) == ("fail", "model", 0, "update")


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs a GradScaler for the CPU")
def test_a_step_that_a_scaler_skips_counts(changed):
    def build(change):
        model = gm.seeded(nn.Linear(8, 2))

        def fit(x):
            optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**127)
            for step, batch in enumerate(x.split(4)):
                optimizer.param_groups[0]["lr"] = 0.11 if change and step == 7 else 0.1
                optimizer.zero_grad()
                scaler.scale((4 * model(batch)).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()

        return fit, gm.randn(32, 8) / 4

    case = changed(build)
    assert case.quickly(False, deep=True)["status"] == "pass"
    assert place(case.quickly(True)) == ("fail", "model", 7, "update")


@pytest.mark.slow
def test_a_form_of_it_is_checked_by_step(changed):
    def build(change):
        current.append(change)
        return fitting()

    current = []
    case = changed(build, forms=gm.Form("other", lambda model, _: fitting(current[-1] or "in parts")[0]))
    assert case.result(False)["status"] == "pass"
    result = case.result("decay")
    assert (result["form"], result["status"], result["step"], result["phase"]) == ("other", "fail", 0, "update")


def test_a_test_gets_what_the_function_returns(project):
    project.write(
        "tests/test_fit.py",
        """
        import torch, gm

        def test_fit(golden):
            model = gm.seeded(torch.nn.Linear(4, 1))
            before = model.weight.clone()

            def fit(x):
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
                for batch in x:
                    model(batch).square().mean().backward()
                    optimizer.step()
                return "done"

            assert golden.run(fit, gm.randn(3, 8, 4)) == "done"
            assert not torch.equal(model.weight, before)
        """,
    )
    project.pytest("--gm-regenerate").expect(0)
    project.pytest().expect(0)


@pytest.mark.parametrize("was_a_number", [False, True])
def test_a_loss_may_be_yielded_as_a_number_or_as_a_tensor(changed, was_a_number):
    from runs import training

    def build(change):
        is_number = was_a_number != bool(change)
        return training(change, steps=3, yields=lambda loss: loss.item() if is_number else loss)

    case = changed(build)
    assert case.quickly("nothing", deep=True)["status"] == "pass"
    assert place(case.quickly("undivided")) == ("fail", "model", 0, "backward")


@pytest.mark.slow
@pytest.mark.extras
def test_the_trainer_of_transformers(changed, tmp_path):
    import transformers

    def build(change):
        rows = [{"input_ids": ids, "labels": ids} for ids in (gm.rand(16, 8) * 50).long()]
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = gm.seeded(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)))
        parts, decay = 2 if change == "in parts" else 1, 0.011 if change == "decay" else 0.01
        batches = {"per_device_train_batch_size": 4 // parts, "gradient_accumulation_steps": parts}
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=3, learning_rate=1e-3, weight_decay=decay, **batches, **quiet
        )
        return transformers.Trainer(model, settings, train_dataset=rows).train, ()

    case = changed(build)
    assert case.quickly("in parts")["status"] == "pass"
    assert place(case.quickly("decay")) == ("fail", "model", 0, "update")


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")
def test_the_trainer_of_lightning(changed, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as its import does for good, after which nothing forks
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self, interval):
            super().__init__()
            self.interval, self.body = interval, nn.Linear(8, 2)

        def training_step(self, x, _):
            return F.mse_loss(self.body(x), x[:, :2])

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
            return [optimizer], [{"scheduler": schedule, "interval": self.interval}]

    def build(interval):
        model = gm.seeded(Regression(interval or "step"))

        def fit(x):
            trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
            trainer.fit(model, torch.utils.data.DataLoader(x, 8, shuffle=True))

        return fit, gm.randn(32, 8)

    assert place(changed(build).quickly("epoch")) == ("fail", "model", 1, "update")
