"""TRL's trainers on a tiny model, as references for the objectives."""

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.templates import CHATML

# TRL would also train the newline after an answer's terminator, and some of its trainers add a start token.
TEMPLATE = "{{ bos_token }}" + CHATML.replace("<|im_end|>\n", "<|im_end|>")
_OPTIONS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def trl_trainer(trainer, config, base_model, rows, folder, **options):
    """The rows are also its `eval_dataset`, which no trainer shuffles."""
    tokenizer = AutoTokenizer.from_pretrained(base_model, chat_template=TEMPLATE)
    adapter = LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_model), adapter)
    data, args = Dataset.from_list(rows), config(folder, **_OPTIONS, **options)
    return trainer(model, args=args, train_dataset=data, eval_dataset=data, processing_class=tokenizer)


def whole_batch(trainer):
    return trainer.data_collator(list(trainer.eval_dataset))
