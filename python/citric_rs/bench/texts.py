"""Fixed texts for checks and timings."""

PARAGRAPH = (
    "Before the railways, every town kept its own time, set by the moment when the sun stood "
    "highest in the sky. A traveller going west had to turn his watch back a few minutes at each "
    "stop, and nobody found this strange. Trains changed that, because a timetable is useless "
    "when the clocks along the line disagree. The companies began to send a single time down the "
    "telegraph wires, and within a generation most of the world had been divided into zones, each "
    "about an hour wide. Farmers complained for years that noon no longer came in the middle of "
    "the day."
)

OPENING = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune"
)
"""The first words of Jane Austen's Pride and Prejudice."""

# Openings for a model to continue, by script. The sketch head is built from none of them.
OPENINGS = {
    "Latin": "The harbour was almost empty that morning, and",
    "Cyrillic": "Вчера вечером в нашем городе",
    "Greek": "Το μικρό χωριό βρίσκεται κοντά στη θάλασσα και",
    "Armenian": "Մեր քաղաքում կա մի հին գրադարան, որը",
    "Georgian": "ჩვენს ქალაქში არის ძველი ბიბლიოთეკა, რომელიც",
    "Hebrew": "בעיר שלנו יש ספרייה ישנה, והיא",
    "Arabic": "في مدينتنا مكتبة قديمة يزورها",
    "Thaana": "އަހަރެމެންގެ ރަށުގައި ހުންނަ",
    "Ethiopic": "በከተማችን ውስጥ አንድ ትልቅ ገበያ አለ፣ እና",
    "Devanagari": "हमारे शहर में एक पुराना पुस्तकालय है, जहाँ",
    "Bengali": "আমাদের শহরে একটি পুরনো গ্রন্থাগার আছে, যেখানে",
    "Gurmukhi": "ਸਾਡੇ ਸ਼ਹਿਰ ਵਿੱਚ ਇੱਕ ਪੁਰਾਣੀ ਲਾਇਬ੍ਰੇਰੀ ਹੈ, ਜਿੱਥੇ",
    "Gujarati": "અમારા શહેરમાં એક જૂનું પુસ્તકાલય છે, જ્યાં",
    "Odia": "ଆମ ସହରରେ ଏକ ପୁରୁଣା ପାଠାଗାର ଅଛି, ଯେଉଁଠି",
    "Tamil": "எங்கள் ஊரில் ஒரு பழைய நூலகம் இருக்கிறது, அங்கே",
    "Telugu": "మా ఊరిలో ఒక పాత గ్రంథాలయం ఉంది, అక్కడ",
    "Kannada": "ನಮ್ಮ ಊರಿನಲ್ಲಿ ಒಂದು ಹಳೆಯ ಗ್ರಂಥಾಲಯವಿದೆ, ಅಲ್ಲಿ",
    "Malayalam": "ഞങ്ങളുടെ നാട്ടിൽ ഒരു പഴയ വായനശാലയുണ്ട്, അവിടെ",
    "Sinhala": "අපේ නගරයේ පැරණි පුස්තකාලයක් තිබේ, එහි",
    "Thai": "ในเมืองของเรามีห้องสมุดเก่าแห่งหนึ่งที่",
    "Lao": "ໃນເມືອງຂອງພວກເຮົາມີຫໍສະໝຸດເກົ່າທີ່",
    "Khmer": "នៅក្នុងទីក្រុងរបស់យើងមានបណ្ណាល័យចាស់មួយដែល",
    "Myanmar": "ကျွန်တော်တို့မြို့မှာ စာကြည့်တိုက်ဟောင်းတစ်ခု ရှိပြီး",
    "Tibetan": "ང་ཚོའི་གྲོང་ཁྱེར་ནང་དཔེ་མཛོད་ཁང་རྙིང་པ་ཞིག་",
    "Han": "这座桥建于一百多年前,",
    "Kana": "きのうの夕方、ちいさなパン屋さんで",
    "Hangul": "우리 동네에는 오래된 도서관이 있는데",
}
