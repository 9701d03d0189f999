from toposentry.cli import main

main()
