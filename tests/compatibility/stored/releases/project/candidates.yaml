candidates:
  - {tag: 'tiny:1b', tier: 1}
  - {tag: 'small:3b', tier: 1}
