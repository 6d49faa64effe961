"""From events to a model directory: the trainer, the Kafka daemon around it, checkpoints and publishing."""
