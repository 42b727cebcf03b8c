# A built-in task. A task.yaml without a dataset file, even an empty task.yaml, selects the packaged dataset.
# The others are room_classification, entity_extraction, memory_extraction and chinese_qa: copy this directory under that name.
