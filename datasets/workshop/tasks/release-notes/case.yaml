# yaml-language-server: $schema=../../../../schemas/case.json
context:
  skills: [release-notes]
  tools:
    - builtin: bash
    - builtin: skill
steps:
  - id: write
    user: We release today, 14 March 2025. merged.txt lists what went in since the last release. Update CHANGELOG.md.
    assert:
      hard:
        - {skill_loaded: release-notes, tag: informational}
