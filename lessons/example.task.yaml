goal: Leave a greeting in the workspace
steps:
  - Draw a banner that says hi
  - Save that banner to greeting.txt
