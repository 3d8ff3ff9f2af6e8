# Causal lip sync in two steps, with LipForcing's settings. docs/distillation.md gives the three stages.
# Beside a 14B --task.teacher, give 1.3B models as --task.student and --task.critic.
# Add --task.data, and check the memory with `dstrainer plan` first. The real weights have not been tried.
task:
  class_path: Distill
  init_args:
    model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
    num_frames: 81
    height: 512
    width: 512
    cache: cache/latents
    clips: {frames: rate, fps: 25}
    # LipForcing also has a mask_image, LatentSync's mask.png, and a SyncNet as its scorer, neither centred nor clamped.
    lip_sync: {enabled: true, features: all}
    causal: {enabled: true, chunk: 3, window: 7, sink: 1, positions: window}
    student_times: [0.999, 0.769]
    guidance: 4.5
    guidance_times: [0.556, 0.882]
    samples: {count: 2, every: 200}
output_dir: runs/lip_sync
precision: bf16
loader_workers: 4
deepspeed: zero3_offload
max_steps: 3000
global_batch_size: 64
optimizer: {lr: 2.0e-6, betas: [0.0, 0.999]}
networks:
  student: {ema_decay: 0.99}
