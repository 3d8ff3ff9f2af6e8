# Text to image on Qwen-Image 20B, a LoRA.
# Add --task.data, and check the memory with `dstrainer plan` first. The real weights have not been tried.
task:
  class_path: VideoFlow
  init_args:
    model: Qwen/Qwen-Image
    num_frames: 1
    height: 1328
    width: 1328
    # What its scheduler gives for this size. At 1024 x 1024 it is 2.0.
    shift: 2.3
    lora: {rank: 16, alpha: 16}
    cache: cache/latents
    offload_encoders: true
    clips: {aspect_buckets: true}
    samples: {count: 2, every: 500, steps: 50, guidance: 4, negative_prompt: " "}
output_dir: runs/qwen_image
precision: bf16
loader_workers: 4
max_steps: 2000
global_batch_size: 8
optimizer: {lr: 1.0e-4, weight_decay: 0.01}
schedule: {name: constant, warmup_steps: 100}
