from quaver.cli import main

main()
