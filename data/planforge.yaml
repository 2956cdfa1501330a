# The example project. `make demo` fetches its model and images, then builds it.
version: 1

targets:
  desktop:
    runtime: auto
    device: 0
    deploy_to: deployed
    accept_simulated: true # so that the example deploys without a GPU too

datasets:
  calibration: {path: images/calibration}
  validation: {path: images/validation}

models:
  resnet18:
    onnx: models/resnet18.onnx
    inputs:
      images:
        shape: [1, 3, 224, 224]
        image: {resize: crop, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    calibration: {dataset: calibration, method: entropy}
    validation: {dataset: validation}
    variants:
      best: {precision: auto, tune: {minutes: 5}} # the fastest that passes; with no GPU, FP16
      fp32: {precision: fp32}
      fp16: {precision: fp16}
      int8: {precision: int8}
