# Every kind of step, with every setting at its default and away from it. See test_keys.py.
targets:
  rtx: {runtime: rtx}
  jetpack5: {ssh: xavier, workspace: 2GiB, tactic_sources: [-cublas]}
  jetpack6: {ssh: orin}
  desktop: {runtime: tensorrt}
datasets:
  photos: images
  few: {path: images, samples: 5}
  classes: classes
  arrays: arrays
models:
  bare: net.onnx
  plain:
    onnx: net.onnx
    calibration: {dataset: photos}
    variants: [fp32, fp16, bf16, int8, fp8]
  tuned:
    onnx: net.onnx
    targets: [jetpack6]
    inputs:
      images:
        shape: [1, 3, 32, 32]
        image: {color: bgr, resize: crop, interpolation: area, pad: 0, crop_fraction: 0.875, scale: 1, mean: [1, 2, 3], std: [9, 9, 9]}
    calibration: {dataset: few, method: percentile, percentile: 99.9}
    validation: {dataset: classes}
    benchmark: {batch_sizes: [1], seconds: 1}
    variants:
      built:
        precision: fp16
        optimization_level: 5
        tf32: false
        aux_streams: 0
        timing_iterations: 8
        profiling_verbosity: none
        sparsity: true
        version_compatible: true
        hardware_compatibility: ampere_plus
        compute_capability: 8.7
        keep_fp32: {op_types: [Gemm], names: [/stem/*]}
      judged:
        precision: int8
        fp16: false
        calibration: {method: mse}
        accuracy:
          min_cosine: 0.99
          max_error: 0.5
          max_top1_drop: 0.01
          headroom_db: 2
          outputs:
            logits: {groups: {low: 0-4}, channel_axis: 1, unordered: false, function: "checks.py:same", min_score: 0.9}
      cached: {precision: int8, quantization: cache, accuracy: {fallback: none}}
      dla: {precision: int8, dla_core: 0, gpu_fallback: false}
  native:
    onnx: net.onnx
    targets: [jetpack5]
    calibration: {dataset: photos, method: tensorrt}
    variants: [int8]
  imported:
    onnx: net.onnx
    targets: [jetpack5]
    calibration: {cache: net.cache}
    validation: {dataset: arrays, outputs: arrays}
    variants: [int8]
  tokens:
    onnx: tokens.onnx
    targets: [desktop]
    profiles: [{batch: [1, 1, 8], sequence: [2, 16, 64]}]
  stereo:
    onnx: stereo.onnx
    targets: [jetpack5]
    plugins: [{library: volume.so, register: register_volume}]
    calibration: {dataset: arrays}
    variants: [int8]
