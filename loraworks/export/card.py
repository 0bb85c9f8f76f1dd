"""The adapter's model card."""

import json
import re
from typing import Any

from loraworks.data.prepare import Prepared
from loraworks.paths import HUB_ID
from loraworks.spec import Spec


def model_card(spec: Spec, data: Prepared, summary: dict[str, Any]) -> str:
    facts = {
        "Name": spec.name,
        "Base model": spec.base_model,
        "Data": ", ".join(part.name for part in data.parts),
        "Training sequences": len(data.train),
        "Steps": summary["exported_step"],
        "Rank and alpha": f"{spec.rank}, {spec.alpha:g}",
        "Learning rate": f"{spec.learning_rate:g}, {spec.lr_scheduler}",
    }
    if summary["eval_loss_after"] is not None and summary["eval_loss_before"] is not None:
        facts["Held-out loss"] = (
            f"{summary['eval_loss_before']:.4f} before, {summary['eval_loss_after']:.4f} after"
        )
    base = f"base_model: {json.dumps(spec.base_model)}\n" if HUB_ID.fullmatch(spec.base_model) else ""
    rows = "".join(f"| {name} | {_as_text(value)} |\n" for name, value in facts.items() if value is not None)
    return f"""---
{base}library_name: peft
pipeline_tag: text-generation
tags: [lora, loraworks]
---
# LoRA adapter

| | |
|---|---|
{rows}
Use the tokenizer and the generation config in this folder: they have the chat template and the
stop tokens of training.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({spec.base_model!r}), "adapter")
model.generation_config = GenerationConfig.from_pretrained("adapter")
tokenizer = AutoTokenizer.from_pretrained("adapter")
```
"""


def _as_text(value: object) -> str:
    """Users' text, with nothing left in it that Markdown would act on."""
    return re.sub(r"[\\`*_\[\]<>|&]", lambda match: "\\" + match[0], " ".join(str(value).split()))
