# An example task: copy this directory to write your own. A {placeholder} is a column of dataset.csv.
system: You sort the messages that customers send to an online shop.
prompt: |
  Message: {message}

  Is this message about billing, delivery or account? Reply with that one word.
label: team     # the column with the expected answer
scorer: exact   # or contains, regex, number, multiple_choice, token_f1, chinese_f1, json_fields, set_f1, similarity, judge
max_tokens: 64
