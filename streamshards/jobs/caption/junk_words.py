"""The words by which `junk_alt` knows an alt-text that says nothing. All are case-folded."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.casefold().split())


# They may stand for any picture. None of them names a thing that a picture shows.
EMPTY = _words(
    """
    image images img imgs photo photos photograph photography picture pictures pic pics pict graphic
    thumbnail thumb thumbs preview gallery album slide slider slideshow carousel banner header
    footer hero logo icon avatar profile user author background bg wallpaper placeholder default
    blank spacer empty untitled unnamed noname unknown undefined null none nan nil na true false
    alt alternate alternative text txt title caption description descriptions name tag label file
    filename attachment media asset upload uploaded uploads download downloaded content post blog
    article item product products listing featured feature main primary additional related sample
    example test temp tmp demo copy edit edited final cropped crop scaled resized rotated original
    version small medium large big full size fullsize res hi hd px min max web website site page
    screenshot screen shot capture snapshot scan scanned clipboard pasted inline embedded figure fig
    loading load missing broken error available unavailable provided found coming soon click tap
    enlarge larger zoom view see read more learn share next previous prev link enter insert add
    your my goes here this that is has an a the of for to at in on by with and no not am pm
    stock royalty free copyright rights reserved all credit source id sku ref permalink
    advertisement ad ads sponsored details info lorem ipsum dolor sit amet object jpg jpeg png gif
    design company front back side rear close home
    dsc dscn dscf dsci dcim mg imgp cimg pxl mp dji gopr mvimg hdr wa fb whatsapp
    bild bilder foto fotos abbildung vorschau vorschaubild unbenannt ohne titel kein keine
    beschreibung bildschirmfoto produktbild beitragsbild zum vergrößern klicken von
    imagen imágenes imagem imagens sin sem título descripción descrição miniatura captura pantalla
    tela producto produto disponible ampliar clic clique para de del la el
    sans titre aucune vignette aperçu écran à cliquez cliquer pour agrandir
    immagine immagini senza titolo anteprima afbeelding zdjęcie obraz obrazek obrázek kép kuva
    billede bilde resim görsel fotoğraf gambar ảnh hình εικόνα
    фото фотография изображение картинка рисунок снимок экрана без названия зображення из
    画像 写真 イメージ 無題 サムネイル 商品画像 スクリーンショット
    图片 圖片 图像 照片 图 无标题 未命名 缩略图 截图 微信图片 点击查看大图
    사진 이미지 그림 썸네일 صورة תמונה عکس تصویر
    """
)
# Shops pile them up for search engines. One or two may be in any sentence.
SELLING = _words(
    """
    buy cheap cheapest sale sales discount discounts deal deals price prices wholesale shipping
    dropshipping online shop outlet offer offers coupon promo clearance bestseller best hot free
    quality supplier suppliers manufacturer manufacturers oem unisex fashion casual arrival pcs
    download kaufen günstig billig angebot preis rabatt bestellen comprar barato baratos oferta
    ofertas precio envío gratis acheter cher soldes prix livraison gratuite купить цена недорого
    доставка скидка 送料無料 激安 通販 セール 包邮 批发 特价 正品 促销
    """
)
# They join the words of a description, and are missing from a row of keywords.
JOINING = _words(
    """
    a an the of in on at by with and from is are
    und mit im der die das et le la les à y en con e и
    """
)
