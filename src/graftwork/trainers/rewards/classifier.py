"""Runs one reward model with transformers, inside a worker process."""

import inspect
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from graftwork.engine import RewardModelSource
from graftwork.errors import UserError, error_summary
from graftwork.trainers.rewards.values import as_reward_value

Messages = list[dict[str, Any]]
Encoding = dict[str, list[int]]  # input_ids, and token_type_ids if the model has them

_BATCH_SAMPLES = 64


class ClassifierHost:
    def __init__(self, source: RewardModelSource, device: torch.device, threads: int) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(threads)
        self._source, self._device, self._what = source, device, f"rl.reward={source.spec}"
        options: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source.folder, **options)
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                source.folder, dtype=source.dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
            self._model = model.to(device).eval()
        except Exception as error:  # transformers raises errors of every kind
            raise UserError(f"{self._what} cannot be loaded: {error_summary(error)}.") from None
        if untrained := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
            raise UserError(
                f"{self._what} has no weights that fit {', '.join(untrained[:3])}, so its rewards would be random. "
                "Give a model that was trained as a sequence classifier, with the config.json that it was saved with."
            )
        self._tokenizer.truncation_side = "left"  # the completion is what is judged
        self._config = self._model.config.get_text_config()
        self._config.use_cache = False
        self._own_padding = getattr(self._config, "pad_token_id", None)
        self._takes_types = "token_type_ids" in inspect.signature(self._model.forward).parameters
        self._may_pad = self._ignores_padding()

    def rewards(
        self, samples: Sequence[str | tuple[Messages, Messages]], origins: Sequence[str]
    ) -> tuple[list[float | None], bool]:
        """A sample is plain text, or a prompt's messages and a completion's. Also returns whether any was truncated."""
        encodings, were_cut = zip(*map(self._encode, samples), strict=True)
        values: list[float | None] = [None] * len(samples)
        for batch in self._batches([len(encoding["input_ids"]) for encoding in encodings]):
            rewards = self._as_rewards(self._logits([encodings[index] for index in batch]))
            for index, reward in zip(batch, rewards.tolist(), strict=True):
                values[index] = as_reward_value(reward, f"{origins[index]}: {self._what}")
        return values, any(were_cut)

    def _encode(self, sample: str | tuple[Messages, Messages]) -> tuple[Encoding, bool]:
        tokenizer, options = self._tokenizer, {"return_attention_mask": False}
        if isinstance(sample, str):
            texts = [sample]
        elif tokenizer.chat_template:
            messages = [message | {"content": message.get("content") or ""} for part in sample for message in part]
            texts = [tokenizer.apply_chat_template(messages, tokenize=False)]
            options["add_special_tokens"] = False  # the template has written them
        else:
            texts = list(map(_plain_text, sample))
            texts = texts if tokenizer.sep_token else ["\n\n".join(texts)]  # a sentence pair, where there are such
        # Only within a list does an empty completion still count as the second of a pair.
        batched = [[text] for text in texts]
        encoding = tokenizer(*batched, **options)
        if is_cut := len(encoding["input_ids"][0]) > self._source.context:
            encoding = tokenizer(*batched, **options, truncation=True, max_length=self._source.context)
        keys = {"input_ids", *["token_type_ids"] * self._takes_types}
        return {key: rows[0] for key, rows in encoding.items() if key in keys}, is_cut

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Samples of like length share a batch."""
        waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while waiting:
            size = min(self._source.batch_tokens // max(lengths[waiting[0]], 1), _BATCH_SAMPLES) * self._may_pad or 1
            yield waiting[:size]
            waiting = waiting[size:]

    @torch.inference_mode()
    def _logits(self, batch: Sequence[Encoding]) -> Tensor:
        """[samples, labels]. Padding goes on the right, where it shifts no position."""
        padding = self._own_padding
        if padding is None or padding < 0:
            # A decoder is read at the last token that is not its padding. With none, that is the very last, so borrow
            # an id that ends no sample. The usual choice, the EOS token, would move the reading to the token before.
            padding = min(set(range(len(batch) + 1)) - {encoding["input_ids"][-1] for encoding in batch})
            self._config.pad_token_id = padding
        columns = {key: [torch.tensor(encoding[key]) for encoding in batch] for key in batch[0]}
        columns["attention_mask"] = list(map(torch.ones_like, columns["input_ids"]))
        inputs = {
            key: pad_sequence(rows, batch_first=True, padding_value=padding * (key == "input_ids")).to(self._device)
            for key, rows in columns.items()
        }
        logits: Tensor = self._model(**inputs).logits
        return logits.reshape(len(batch), -1).float().cpu()

    def _as_rewards(self, logits: Tensor) -> Tensor:
        label, problem = self._source.label, self._model.config.problem_type
        if label is None or problem == "regression":
            return logits[:, label or 0]
        logits = logits.double()  # so that samples near certainty still differ
        return (logits.sigmoid() if problem == "multi_label_classification" else logits.softmax(-1))[:, label]

    def _ignores_padding(self) -> bool:
        """Some models mix padding in, or read their last position. Those get one sample at a time."""
        batch = [self._encode(text)[0] for text in ("Yes.", "This is a longer sample, which has many more tokens.")]
        alone = torch.cat([self._logits([encoding]) for encoding in batch])
        if alone.shape[1] != self._model.config.num_labels:
            raise UserError(
                f"{self._what} gives {alone.shape[1]} logits for a sample, and its config.json has "
                f"{self._model.config.num_labels} labels. Call it from a reward function."
            )
        if self._model.config.is_encoder_decoder:  # they need as many EOS tokens in each sample, and text may add some
            return False
        tolerance = 1e-4 if self._source.dtype == torch.float32 else 3e-2
        try:
            return torch.allclose(self._logits(batch), alone, rtol=tolerance, atol=tolerance)
        except (ValueError, RuntimeError):
            return False


def _plain_text(messages: Messages) -> str:
    parts: list[Any] = []
    for message in messages:
        content = message.get("content")
        parts += [part.get("text") for part in content] if isinstance(content, list) else [content]
        parts += [call.get("function", call) for call in message.get("tool_calls") or ()]
    return "\n\n".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts if part
    )
