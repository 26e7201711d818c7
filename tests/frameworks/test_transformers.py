import pytest
import tokenizers
import torch
import transformers

WORDS = ["[PAD]", "[MASK]", *(f"w{number}" for number in range(30))]


@pytest.fixture
def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[PAD]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", mask_token="[MASK]")


def sentences():
    return [" ".join(WORDS[at] for at in torch.randint(2, len(WORDS), (8 + row % 11,))) for row in range(32)]


def tiny_bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(WORDS), **sizes))


def trainer_for(tokenizer, trainer_class=transformers.Trainer, **options):
    arguments = transformers.TrainingArguments(
        "output",
        num_train_epochs=2,
        per_device_train_batch_size=8,
        dataloader_num_workers=2,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    # This collator pads, and masks words at random in the worker.
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    rows = [tokenizer(sentence) for sentence in sentences()]
    return trainer_class(tiny_bert(), arguments, data_collator=collator, train_dataset=rows)


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("persistent", [False, True])
def test_trainer(patched, tokenizer, persistent):
    def train(_):
        trainer = trainer_for(tokenizer, save_strategy="no", dataloader_persistent_workers=persistent)
        trainer.train()
        return losses_of(trainer)

    patched.assert_same_losses(train, steps=8)


def test_trainer_resuming_in_the_middle_of_an_epoch(patched, tokenizer):
    def train(_):
        trainer_for(tokenizer, save_steps=3).train()
        trainer = trainer_for(tokenizer, save_strategy="no")
        trainer.train(resume_from_checkpoint="output/checkpoint-3")
        return losses_of(trainer)

    patched.assert_same_losses(train, steps=8, batches=8 + 5)


def test_trainer_with_a_loader_of_the_users(both_ways, tokenizer):
    def train(cls):
        class Trainer(transformers.Trainer):
            def get_train_dataloader(self):
                return cls(self.train_dataset, 8, shuffle=True, num_workers=2, collate_fn=self.data_collator)

        trainer = trainer_for(tokenizer, Trainer, save_strategy="no")
        trainer.train()
        return losses_of(trainer)

    both_ways.assert_same_losses(train, steps=8)


def test_a_batch_encoding_keeps_its_encodings(both_ways, tokenizer):
    def load(cls):
        def collate(texts):
            return tokenizer(texts, padding=True, return_tensors="pt")

        return list(cls(sentences(), 8, shuffle=True, num_workers=2, collate_fn=collate))

    for expected, actual in zip(*both_ways.run(load)):
        assert type(actual) is transformers.BatchEncoding
        torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
        assert [actual.word_ids(row) for row in range(8)] == [expected.word_ids(row) for row in range(8)]
    both_ways.assert_carried(4)
