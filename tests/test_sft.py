"""`SFTModule`, against one plain forward pass for each example."""

import copy
from functools import partial
from pathlib import Path

import dense
import harness
import launch
import pytest
import torch
from harness import adapted, words
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import AutoPeftModelForCausalLM
from pictures import noise, picture_rows
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm
from torch.utils.data import DataLoader

from lightning_grpo import DataError, GRPOLoss, Paths, PromptDataModule, SFTModule, cli
from lightning_grpo.callbacks import DtypeAlignment, ExportModel, MemoryAutotune

ROWS = [{"prompt": words(size, size), "sql": words(30 - size, -size)} for size in (14, 5, 21, 29, 9)]
BOS, END, USER, ASSISTANT = 1, 2, 5, 6


def ids_of(text):
    return [int(word[1:]) for word in text.split()]


def lines_of(rows):
    """The tokens by hand, from the harness's template."""
    return [
        dense.Line([BOS, USER, *ids_of(row["prompt"]), END, ASSISTANT], [*ids_of(row["sql"]), END], 1.0) for row in rows
    ]


def dense_loss(model, lines):
    return -torch.cat([dense.scores(model, line)[0] for line in lines]).mean()


def error_of(gradient, model, lines):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    expected = torch.autograd.grad(dense_loss(model, lines), list(weights.values()), materialize_grads=True)
    return dense.relative_error(gradient, dict(zip(weights, expected, strict=True)))


class Gradients(harness.L.Callback):
    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps.append({name: harness.full(weight.grad) for name, weight in module.policy.trainable().items()})


def data_of(rows=ROWS, **options):
    return PromptDataModule(rows, **{"reply_column": "sql", "shuffle": False} | options)


def fit(model, data=None, callbacks=(), trainer=None, ckpt_path=None, **arguments):
    defaults = {} if isinstance(model, str) else {"processor": harness.tokenizer()}
    module = SFTModule(model, **defaults | arguments)
    seen = Gradients()
    trainer = harness.trainer_for(callbacks=[*callbacks, seen], **trainer or {})
    trainer.fit(module, data_of() if data is None else data, ckpt_path=ckpt_path)
    return module, seen.steps


@pytest.mark.parametrize(("layout", "tokens"), [("shared", 4096), ("shared", 16), ("cached", 70), ("padded", 70)])
def test_the_gradient_is_that_of_the_mean_over_reply_tokens(layout, tokens):
    model = adapted(tiny_model("llama")) if tokens == 70 else tiny_model("llama")
    plain = copy.deepcopy(model)
    module, (gradient,) = fit(model, paths=Paths(layout=layout), micro_batch_tokens=tokens)
    assert error_of(gradient, plain, lines_of(ROWS)) < 1e-4
    assert module.logged["loss"] == pytest.approx(dense_loss(plain, lines_of(ROWS)).item(), rel=1e-5)
    assert module.logged["tokens"] == sum(len(line.ids) for line in lines_of(ROWS))


def test_the_mean_spans_accumulated_batches_and_validation_gives_the_held_out_loss():
    data = data_of(ROWS[:3], val=ROWS[3:], batch_size=2, val_batch_size=1)
    module, (gradient,) = fit(tiny_model("llama"), data, trainer={"accumulate_grad_batches": 2})
    assert error_of(gradient, tiny_model("llama"), lines_of(ROWS[:3])) < 1e-4
    assert module.logged["loss"] == pytest.approx(dense_loss(module.model, lines_of(ROWS[3:])).item(), rel=1e-5)


@pytest.mark.parametrize("source", ["no column", "a column", "a DataLoader"])
def test_every_turn_of_a_chat_has_loss(source):
    turns = [("system", "w10"), ("user", "w11"), ("assistant", "w12 w13"), ("tool", "w14"), ("assistant", "w15")]
    rows = [{"prompt": [{"role": role, "content": text} for role, text in turns]}]
    data = data_of(rows, reply_column="sql" if source == "a column" else None)
    _, (gradient,) = fit(tiny_model("llama"), DataLoader(rows, collate_fn=list) if source == "a DataLoader" else data)
    mask = [True] * 3 + [False] * 4 + [True] * 2
    line = dense.Line([1, 4, 10, 2, 5, 11, 2, 6], [12, 13, 2, 7, 14, 2, 6, 15, 2], 1.0, mask)
    assert error_of(gradient, tiny_model("llama"), [line]) < 1e-4


def test_images_reach_the_model_and_the_tower_trains():
    model, processor, placeholder = tiny_vlm("llava")
    plain = copy.deepcopy(model)
    rows = [row | {"sql": "w20 w21"} for row in picture_rows(placeholder)]
    _, (gradient,) = fit(model, data_of(rows, chat=False), processor=processor)
    lines = []
    for row in rows:
        inputs = dict(processor(text=[row["prompt"]], images=row.get("images") or None, return_tensors="pt"))
        del inputs["attention_mask"]
        lines.append(dense.Line(inputs.pop("input_ids")[0].tolist(), [20, 21, END], 1.0, inputs=inputs))
    assert error_of(gradient, plain, lines) < 1e-4


def test_a_turn_does_not_see_the_image_of_a_later_one():
    model, processor, placeholder = tiny_vlm("llava")
    processor.chat_template = harness.CHAT_TEMPLATE.replace("IMAGE", placeholder)
    plain = copy.deepcopy(model)
    turns = [("user", "w10"), ("assistant", "w11"), ("user", "<image> w12"), ("assistant", "w13")]
    chat = [{"role": role, "content": text} for role, text in turns]
    image = noise((24, 24))
    _, (gradient,) = fit(model, data_of([{"prompt": chat, "image": image}]), processor=processor)
    text = f"<s> w5 w10 </s> w6 w11 </s> w5 {placeholder} w12 </s> w6"
    inputs = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")
    second = dense.Line(inputs.input_ids[0].tolist(), [13, END], 1.0, inputs={"pixel_values": inputs.pixel_values})
    first = dense.Line([BOS, USER, 10, END, ASSISTANT], [11, END], 1.0)
    assert error_of(gradient, plain, [first, second]) < 1e-4


@pytest.mark.parametrize(
    ("rows", "column", "message"),
    [
        (ROWS, "SQL query", "no reply to train on.*the row has: sql"),
        (ROWS, None, "Set reply_column"),
        ([*ROWS, {"prompt": "w10", "sql": " "}], "sql", "row 5: the reply is empty"),
    ],
)
def test_a_row_without_a_reply_is_refused_before_the_model_loads(tiny_folder, rows, column, message):
    module = SFTModule(tiny_folder)
    with pytest.raises(DataError, match=message):
        harness.trainer_for().fit(module, data_of(rows, reply_column=column))
    assert module.policy is None


@pytest.mark.slow
def test_a_resume_ends_where_an_unbroken_run_does_and_both_exports_open(tiny_folder):
    def run(steps, *callbacks, ckpt_path=None):
        torch.manual_seed(0)
        options = dict(max_steps=steps, enable_checkpointing=bool(callbacks))
        data = data_of(batch_size=2, shuffle=True)
        return fit(tiny_folder, data, callbacks, options, ckpt_path, lora={"r": 2}, warmup_steps=3)[0]

    def callbacks():
        return ModelCheckpoint("saved", every_n_train_steps=1), MemoryAutotune(), DtypeAlignment(), ExportModel("out")

    unbroken = harness.weights_of(run(4).model)
    run(2, *callbacks())
    resumed = run(4, *callbacks(), ckpt_path=next(Path("saved").glob("*.ckpt")))
    assert resumed.logged["learning_rate"] == pytest.approx(1e-2 / 8)
    torch.testing.assert_close(harness.weights_of(resumed.model), unbroken)
    cli.export(str(last := next(Path("saved").glob("*step=4*"))), "by_command")
    for folder in ("out", "by_command"):
        exported = AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True)
        torch.testing.assert_close(harness.weights_of(exported), unbroken)
    with pytest.raises(ValueError, match="is of SFT training, so GRPO cannot go on"):
        harness.fit(tiny_folder, lora={"r": 2}, ckpt_path=last)


def warmed_then_grpo(folder, options, batch_size):
    """The errors of both modules' gradients. GRPO's is of its second step, where the reference matters."""
    lora = {"r": 4, "init_lora_weights": False}
    torch.manual_seed(1)
    sft = SFTModule(folder, lora=lora, optimizer=partial(torch.optim.SGD, lr=0.5), micro_batch_tokens=40)
    first, seen = harness.L.Callback(), Gradients()
    first.on_train_start = lambda *_: vars(first).update(weights=harness.weights_of(sft.model))
    harness.trainer_for(callbacks=[first, seen], **options()).fit(sft, data_of(batch_size=batch_size))
    plain = adapted(tiny_model("llama"))
    sft_error = error_of(seen.steps[0], dense.with_weights(plain, first.weights), lines_of(ROWS))
    warmed = harness.weights_of(sft.model)

    run = harness.Recorder()
    run.plain = plain
    grpo = harness.module_for(sft.model, processor=sft.processor, loss=GRPOLoss(beta=0.5))
    harness.trainer_for(callbacks=[run], max_steps=2, **options()).fit(grpo, PromptDataModule(ROWS))
    assert grpo.model is sft.model
    torch.testing.assert_close(run.steps[0].weights, warmed)
    lines = [line for some in grpo.ranks.gather(harness.lines_of(run.steps[1].groups)) for line in some]
    return sft_error, harness.error_of(run, 1, lines=lines, beta=0.5)


def test_grpo_trains_the_same_adapter_with_the_warmed_model_as_its_reference(tiny_folder):
    assert max(warmed_then_grpo(tiny_folder, dict, 8)) < 1e-4


def on_ranks(strategy, folder):
    options = launch.spread(strategy) | {"max_steps": 2}
    _, (_, lone) = fit(tiny_model("llama"), data_of(batch_size=2), trainer=options, learning_rate=0.0)
    idle_rank = error_of(lone, tiny_model("llama"), lines_of(ROWS[4:]))
    return idle_rank, *warmed_then_grpo(folder, partial(launch.spread, strategy), 3)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_gradients_on_two_ranks(strategy, tiny_folder, tmp_path):
    for errors in launch.results(on_ranks, tmp_path, strategy, tiny_folder):
        assert max(errors) < 1e-4
