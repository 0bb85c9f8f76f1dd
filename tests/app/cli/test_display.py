from app.cli.display import held_out_facts
from loraworks.formats.report import ExportedStep


def test_the_summary_shows_the_metrics_of_heads_and_objectives_beside_the_loss():
    names = ("loss", "loss/next_token", "accuracy/next_token", "perplexity", "accuracy/topic", "margin/kto")
    step = ExportedStep(
        exported_step=9,
        best_step=9,
        eval_loss_before=0.5,
        eval_loss_after=0.75,
        held_out_before=dict.fromkeys(names, 0.5),
        held_out_after=dict.fromkeys(names, 0.75),
        held_out_intervals_after={"accuracy/topic": [0.6, 0.9]},
    )
    assert held_out_facts(step) == {
        "Held-out loss": "0.5 before, 0.75 after",
        "Perplexity": "0.5 before, 0.75 after",
        "Held-out accuracy/topic": "0.5 before, 0.75 after (0.6 to 0.9)",
        "Held-out margin/kto": "0.5 before, 0.75 after",
    }
