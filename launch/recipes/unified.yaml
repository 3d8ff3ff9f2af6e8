# Two streams and three tasks on Wan 2.2 5B, with UnityVideo's settings.
# Add --task.data, and check the memory with `dstrainer plan` first. The real weights have not been tried.
task:
  class_path: UnifiedVideoFlow
  init_args:
    model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    cache: cache/latents
    clips: {frames: even}
    modality_prompts:
      depth: A depth video of the scene, in which each pixel's value tells how far its surface lies from the camera.
      raft: An optical flow video, in which hue tells which way each pixel moves and saturation tells how fast.
      segmentation: A segmentation video, in which each object is one flat colour that sets it off from its surroundings.
      skeleton: A pose video, in which each person is a stick figure of joints and the bones between them.
      densepose: A dense pose video, in which colour maps each point of a person to its place on the body's surface.
    samples: {count: 2, every: 1000}
output_dir: runs/unified
precision: bf16
loader_workers: 4
deepspeed: zero3_offload
max_steps: 20000
global_batch_size: 32
max_grad_norm: 1.5
optimizer:
  lr: 5.0e-5
  weight_decay: 0.01
  groups: [{pattern: "*auxiliary_*", lr_multiplier: 10}]
schedule: {name: cosine, warmup_steps: 200, min_ratio: 0.1}
ema: {decay: 0.9999}
