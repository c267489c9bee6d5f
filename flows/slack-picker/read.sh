# Copies the newest attachment to lines.txt, without Windows line ends, and describes it.
set -eu
newest=
for file in attachments/*; do
    if [ -z "$newest" ] || [ "$file" -nt "$newest" ]; then newest=$file; fi
done
awk 'NR == 1 { sub(/^\357\273\277/, "") } { sub(/\r$/, ""); print }' < "$newest" > lines.txt
echo "$(wc -l < lines.txt) lines, $(sort -u lines.txt | wc -l) of them different"
