"""The usual hand-written Stable Diffusion step, for benchmarks.images. It imports nothing of loraworks.

Pictures are decoded before the clock starts. SD 1.x's autoencoder runs in half precision; SDXL's cannot
in fp16, so it is in fp32, as in diffusers' own scripts.
"""

import json
import sys
import time
from pathlib import Path

import diffusers
import torch
from peft import LoraConfig
from PIL import Image, ImageOps

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"]


def main(job: dict, output: Path) -> None:
    device, dtype, side = job["device"], getattr(torch, job["dtype"]), job["resolution"]
    pipe = diffusers.DiffusionPipeline.from_pretrained(job["base_model"], dtype=dtype).to(device)
    xl, scheduler = (
        hasattr(pipe, "text_encoder_2"),
        diffusers.DDPMScheduler.from_config(pipe.scheduler.config),
    )
    vae = pipe.vae.float() if xl else pipe.vae
    pipe.unet.requires_grad_(False).add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS))
    trained = [parameter for parameter in pipe.unet.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer = torch.optim.AdamW(trained, 1e-4)
    pictures = [
        ImageOps.fit(Image.open(p), (side, side)) for p in sorted(Path(job["dataset_path"]).glob("*.jp*g"))
    ]
    pixels, lines = pipe.image_processor.preprocess(pictures), []
    sizes = torch.tensor([[side, side, 0, 0, side, side]], device=device)

    for step in range(job["max_steps"]):
        started = time.perf_counter()
        with torch.no_grad():
            encoded = vae.encode(pixels[step % len(pixels)][None].to(device, vae.dtype)).latent_dist
            latent = (encoded.sample() * vae.config.scaling_factor).to(dtype)
            text = pipe.encode_prompt(
                job["instance_prompt"],
                device=device,
                num_images_per_prompt=1,
                do_classifier_free_guidance=False,
            )
        noise, timestep = torch.randn_like(latent), torch.randint(1000, (1,), device=device)
        added = {"text_embeds": text[2], "time_ids": sizes} if xl else None
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            noisy = scheduler.add_noise(latent, noise, timestep)
            found = pipe.unet(noisy, timestep, text[0], added_cond_kwargs=added).sample
        loss = torch.nn.functional.mse_loss(found.float(), noise.float())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        lines.append({"loss": loss.item(), "seconds": time.perf_counter() - started})

    output.mkdir()
    (output / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    peak = torch.cuda.max_memory_reserved() if device == "cuda" else None
    (output / "report.json").write_text(json.dumps({"peak_memory_bytes": peak}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
