"""Two trainers of one's own: a Trainer subclass, and a plain loop."""

import accelerate
import torch
import transformers


class RowMeanTrainer(transformers.Trainer):
    """Gives every row the same weight, however long it is."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return row_mean_loss(model, inputs)


def row_mean_loss(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    targets = batch["labels"][:, 1:].to(logits.device)
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), targets, reduction="none")
    return (losses.sum(dim=1) / (targets != -100).sum(dim=1)).mean()


def subclass(run):
    trainer = RowMeanTrainer(
        args=run.arguments(transformers.TrainingArguments),
        model=run.with_adapter(run.load_model()),
        train_dataset=run.dataset("tokens"),
        data_collator=transformers.DataCollatorForLanguageModeling(run.tokenizer, mlm=False),
    )
    trainer.model_accepts_loss_kwargs = False  # the loss is a plain mean, so the Trainer has to divide it
    return trainer


def loop(run):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=run.job.grad_accum)
    model = run.with_adapter(run.load_model())
    collate = transformers.DataCollatorForLanguageModeling(run.tokenizer, mlm=False)
    batches = torch.utils.data.DataLoader(run.dataset("tokens"), run.job.micro_batch_size, collate_fn=collate)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), batches)
    for batch in batches:
        with accelerator.accumulate(model):
            loss = row_mean_loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
