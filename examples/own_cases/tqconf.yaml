# This file marks a folder of your own cases, and may be empty. A case cites one of these ids, or one of the suite's.
requirements:
  FORK-1:
    must: A verify step MUST stay right when it crosses into a new page.
    reason: The fork's verify kernel looks up one page for each request.
