from mlrt.cli import main

main()
