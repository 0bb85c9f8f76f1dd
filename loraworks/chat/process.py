"""The chat process, on the line that `channel` describes. Its first request names a device.

Each later one is a `question`, which gets `text` events and then a `result` or an `error`. Whatever
comes while an answer is being written cuts that short.
"""

import traceback
from contextlib import suppress
from pathlib import Path

from loraworks.channel import Parent
from loraworks.errors import DoesNotFitError, LoraworksError, first_line
from loraworks.work import import_everything


def main() -> None:
    parent = Parent.on_standard_streams()
    with suppress(OSError):  # if memory runs out, the kernel should end this and not a trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    import_everything()
    import torch

    from loraworks.chat.questions import Question
    from loraworks.chat.shelf import Shelf
    from loraworks.chat.writing import write
    from loraworks.memory import host
    from loraworks.memory.exhaustion import is_out_of_memory
    from loraworks.models.devices import usable_threads

    torch.set_num_threads(usable_threads())
    device = torch.device(parent.request["device"])
    shelf, requests = Shelf(device), parent.later_requests
    while True:
        if "question" not in (request := requests.get()):
            continue
        try:
            question = Question.model_validate(request["question"])
            result = write(
                shelf.speaker(question.source),
                question,
                lambda text: parent.send("text", text=text),
                lambda: not requests.empty(),
            )
            memory = torch.cuda.memory_reserved(device) if device.type == "cuda" else host.resident()
            parent.send("result", **result, memory_bytes=memory)
        except LoraworksError as error:
            parent.send_error(error)
        except Exception as error:
            if is_out_of_memory(error):
                parent.send_error(DoesNotFitError("Memory ran out. Shorten the conversation, or free some."))
            else:
                traceback.print_exception(error)
                cause = f"{type(error).__name__}: {first_line(error)}"
                parent.send_error(
                    LoraworksError(f"The model failed with {cause}. The service's log has more.")
                )


if __name__ == "__main__":
    main()
